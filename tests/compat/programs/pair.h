/* Two ends in one process, each with a context of its own. */
#include "support.h"

static struct end a, b;

static void introduce(void)
{
	a = open_end(), b = open_end();
	a.peer = b.own, b.peer = a.own;
}

static void connect_both(enum ibv_mtu mtu)
{
	bring_up(&a, mtu);
	bring_up(&b, mtu);
}

/* Sends a few bytes from `a` to `b`. */
static void exchange(void)
{
	CHECK(!post_receive(&b) && !post(&a, IBV_WR_SEND, 5, IBV_SEND_SIGNALED));
	CHECK(expect(&b, IBV_WC_RECV).byte_len == 5);
	expect(&a, IBV_WC_SEND);
}
