/* What the C tests share. Every structure starts as junk, which must change no result. */
#include <fcntl.h>
#include <metaroce.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                                  \
	do {                                                                              \
		if (!(condition)) {                                                       \
			fprintf(stderr, "%s:%d: %s (errno %d)\n", __FILE__, __LINE__, #condition, errno); \
			_exit(1);                                                         \
		}                                                                         \
	} while (0)
#define JUNK(type, name) type name; memset(&name, 0xa5, sizeof(name))

enum { MTU = 1024, SIZE = 64 * MTU, DEPTH = 4 };
enum { RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
		IBV_ACCESS_REMOTE_ATOMIC };

/* All that one end tells the other. */
struct card {
	union ibv_gid gid;
	uint64_t addr;
	uint32_t qp_num, psn, rkey;
};

struct end {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	uint8_t *bytes;
	struct card own, peer;
	enum ibv_qp_type type;
	uint8_t timeout;
};

static struct ibv_qp_init_attr_ex queues(struct end *end)
{
	JUNK(struct ibv_qp_init_attr_ex, init);
	init.send_cq = init.recv_cq = end->cq;
	init.srq = NULL;
	init.cap = (struct ibv_qp_cap){DEPTH, DEPTH, 2, 2, 0};
	init.qp_type = end->type;
	init.sq_sig_all = 0;
	init.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	init.pd = end->pd;
	init.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
	return init;
}

static struct end end_on(struct ibv_context *context)
{
	struct end end = {context, .bytes = calloc(1, SIZE), .timeout = 18, .type = METAROCE_QPT};
	CHECK((end.pd = ibv_alloc_pd(end.context)));
	CHECK((end.channel = ibv_create_comp_channel(end.context)));
	CHECK((end.cq = ibv_create_cq(end.context, 4 * DEPTH, NULL, end.channel, 0)));
	CHECK((end.mr = ibv_reg_mr(end.pd, end.bytes, SIZE, RIGHTS)));
	struct ibv_qp_init_attr_ex init = queues(&end);
	CHECK((end.qp = ibv_create_qp_ex(end.context, &init)));
	end.own = (struct card){{}, (uintptr_t)end.bytes, end.qp->qp_num, getpid(), end.mr->rkey};
	CHECK(!ibv_query_gid(end.context, 1, 0, &end.own.gid));
	return end;
}

static struct end open_end(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;
	CHECK(devices && (context = ibv_open_device(devices[0])));
	ibv_free_device_list(devices);
	return end_on(context);
}

/* Gives `end` a new queue pair, of `type`. */
static void retype(struct end *end, enum ibv_qp_type type)
{
	end->type = type;
	struct ibv_qp_init_attr_ex init = queues(end);
	CHECK(!ibv_destroy_qp(end->qp) && (end->qp = ibv_create_qp_ex(end->context, &init)));
	end->own.qp_num = end->qp->qp_num;
}

/* Takes `end` to `state`, with the attributes of that step and those in `more`, less `fewer`. */
static int step(struct end *end, enum ibv_qp_state state, enum ibv_mtu mtu, int more, int fewer)
{
	JUNK(struct ibv_qp_attr, attr);
	int mask = 0;
	attr.qp_state = state;
	if (state == IBV_QPS_INIT) {
		attr.pkey_index = 0, attr.port_num = 1, attr.qp_access_flags = RIGHTS;
		mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
	} else if (state == IBV_QPS_RTR) {
		attr.path_mtu = mtu, attr.dest_qp_num = end->peer.qp_num, attr.rq_psn = end->peer.psn;
		attr.max_dest_rd_atomic = 4, attr.min_rnr_timer = 12;
		attr.ah_attr.is_global = 1, attr.ah_attr.port_num = 1;
		attr.ah_attr.grh.sgid_index = 0, attr.ah_attr.grh.dgid = end->peer.gid;
		mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	} else if (state == IBV_QPS_RTS) {
		attr.timeout = end->timeout, attr.retry_cnt = attr.rnr_retry = 7;
		attr.sq_psn = end->own.psn, attr.max_rd_atomic = 4;
		mask = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
		       IBV_QP_MAX_QP_RD_ATOMIC;
	}
	return ibv_modify_qp(end->qp, &attr, (IBV_QP_STATE | mask | more) & ~fewer);
}

static void bring_up(struct end *end, enum ibv_mtu mtu)
{
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		CHECK(!step(end, state, mtu, 0, 0));
}

/* Posts the first `length` bytes, with the length as its `wr_id` and its immediate. */
static int post(struct end *end, enum ibv_wr_opcode opcode, uint32_t length, unsigned flags)
{
	struct ibv_sge sge = {(uintptr_t)end->bytes, length, end->mr->lkey};
	struct ibv_send_wr *bad = NULL;
	JUNK(struct ibv_send_wr, wr);
	wr.wr_id = wr.imm_data = length, wr.next = NULL, wr.sg_list = &sge, wr.num_sge = 1;
	wr.opcode = opcode, wr.send_flags = flags;
	wr.wr.rdma.remote_addr = end->peer.addr, wr.wr.rdma.rkey = end->peer.rkey;
	int status = ibv_post_send(end->qp, &wr, &bad);
	CHECK(bad == (status ? &wr : NULL));
	return status;
}

static int post_receive(struct end *end)
{
	struct ibv_sge sge = {(uintptr_t)end->bytes, SIZE, end->mr->lkey};
	struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;
	return ibv_post_recv(end->qp, &wr, &bad);
}

/* Sleeps on the channel until there is a completion. */
static struct ibv_wc next(struct end *end)
{
	struct ibv_wc wc;
	struct ibv_cq *cq;
	void *unused;
	for (;;) {
		CHECK(!ibv_req_notify_cq(end->cq, 0));
		if (ibv_poll_cq(end->cq, 1, &wc) == 1)
			return wc;
		CHECK(!ibv_get_cq_event(end->channel, &cq, &unused) && cq == end->cq);
		ibv_ack_cq_events(cq, 1);
	}
}

static struct ibv_wc expect(struct end *end, enum ibv_wc_opcode opcode)
{
	struct ibv_wc wc = next(end);
	CHECK(wc.status == IBV_WC_SUCCESS);
	CHECK(wc.opcode == opcode);
	return wc;
}

static int is_empty(struct end *end)
{
	struct ibv_wc wc;
	return ibv_poll_cq(end->cq, 1, &wc) == 0;
}

static void reap(int children)
{
	for (int status; children--;)
		CHECK(wait(&status) > 0 && status == 0);
}

struct test {
	const char *name;
	void (*run)(void);
};

static int run_named(const struct test *tests, const char *name)
{
	while (tests->name && strcmp(tests->name, name))
		tests++;
	CHECK(tests->name);
	tests->run();
	return 0;
}
