/* What a program that watches its memory or its completions may rely on: placement TEST */
#include <stdatomic.h>
#include <time.h>

#include "pair.h"

/* The processor time that each case takes. How many writes fit in it depends on the machine. */
enum { EFFORT = CLOCKS_PER_SEC / 4 };

static atomic_int finished;
static uint32_t offset, length;

static void connect_rc(void)
{
	a = open_end(), b = open_end();
	retype(&a, IBV_QPT_RC), retype(&b, IBV_QPT_RC);
	a.peer = b.own, b.peer = a.own;
	connect_both(IBV_MTU_4096);
}

/* Writes `length` bytes at `offset` again and again, as `fill` makes them, while `watch` runs. */
static void write_watched(void (*fill)(int round), void *(*watch)(void *))
{
	pthread_t watcher;
	memset(b.bytes, 0, SIZE);
	a.peer.addr = b.own.addr + offset, finished = 0;
	CHECK(!pthread_create(&watcher, NULL, watch, NULL));
	for (clock_t end = clock() + EFFORT, round = 1; clock() < end; round++) {
		fill(round);
		CHECK(!post(&a, IBV_WR_RDMA_WRITE, length, IBV_SEND_SIGNALED));
		expect(&a, IBV_WC_RDMA_WRITE);
	}
	finished = 1;
	CHECK(!pthread_join(watcher, NULL));
}

static void alternate(int round)
{
	memset(a.bytes, -(round % 2), length);
}

/* Looks at the last word that the write covers, which is as wide as it can be. */
static void *watch_word(void *unused)
{
	uint32_t width = length < 8 ? length : 8;
	void *word = b.bytes + (offset + length) / width * width - width;
	while (!finished) {
		int64_t value = width == 8 ? *(volatile int64_t *)word :
				width == 4 ? *(volatile int32_t *)word : *(volatile int16_t *)word;
		CHECK(value == 0 || value == -1);
	}
	return NULL;
}

static void whole_words(void)
{
	const uint32_t writes[][2] = {{2, 2}, {4, 4}, {8, 8}, {0, 12}, {3, 18}};
	connect_rc();
	for (int i = 0; i < 5; i++) {
		offset = writes[i][0], length = writes[i][1];
		write_watched(alternate, watch_word);
	}
}

static void count(int round)
{
	for (uint32_t i = 0; i < length / 8; i++)
		((uint64_t *)a.bytes)[i] = round;
}

/* Takes the last word but two for a flag, which no earlier word may lag behind. */
static void *watch_flag(void *unused)
{
	_Atomic uint64_t *words = (void *)b.bytes;
	while (!finished) {
		uint64_t flag = words[length / 8 - 3];
		CHECK(words[0] >= flag && words[length / 16] >= flag);
	}
	return NULL;
}

static void rising(void)
{
	connect_rc();
	for (length = 64; length <= 4096; length *= 8)
		write_watched(count, watch_flag);
}

/* A send that is too long for its receive fails at both ends, even by what could be padding. */
static void long_send(void)
{
	for (uint32_t excess = 1; excess <= 3; excess++) {
		connect_rc();
		struct ibv_sge sge = {(uintptr_t)b.bytes, 64 - excess, b.mr->lkey};
		struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;
		CHECK(!ibv_post_recv(b.qp, &wr, &bad) && !post(&a, IBV_WR_SEND, 64, IBV_SEND_SIGNALED));
		CHECK(next(&a).status == IBV_WC_REM_INV_REQ_ERR && next(&b).status == IBV_WC_LOC_LEN_ERR);
	}
}

/* The receive that a write with immediate would have completed tells why it did not. */
static void bad_key(void)
{
	connect_rc();
	a.peer.rkey ^= 1;
	CHECK(!post_receive(&b) && !post(&a, IBV_WR_RDMA_WRITE_WITH_IMM, 8, 0));
	CHECK(next(&a).status == IBV_WC_REM_ACCESS_ERR && next(&b).status == IBV_WC_LOC_ACCESS_ERR);
}

int main(int argc, char **argv)
{
	const struct test tests[] = {
		{"whole_words", whole_words}, {"rising", rising}, {"long_send", long_send},
		{"bad_key", bad_key}, {},
	};
	CHECK(argc == 2);
	return run_named(tests, argv[1]);
}
