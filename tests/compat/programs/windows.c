/* Memory windows, and the resizing of a shared receive queue: windows TEST */
#include "pair.h"

enum { START = 1024, LENGTH = 256 };

static struct ibv_mw *mw;
static struct ibv_mw_bind_info range;

/* `b` has a region that `a` may not reach, and a window to bind to a part of it. */
static void prepare(enum ibv_mw_type type)
{
	introduce();
	connect_both(IBV_MTU_1024);
	range.mr = ibv_reg_mr(b.pd, b.bytes, SIZE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
	range.addr = (uintptr_t)b.bytes + START, range.length = LENGTH;
	range.mw_access_flags = IBV_ACCESS_REMOTE_WRITE;
	CHECK(range.mr && (mw = ibv_alloc_mw(b.pd, type)));
	memset(a.bytes, 9, SIZE);
}

static enum ibv_wc_status write_through(uint32_t rkey, uint64_t addr, uint32_t length)
{
	a.peer.rkey = rkey, a.peer.addr = addr;
	CHECK(!post(&a, IBV_WR_RDMA_WRITE, length, IBV_SEND_SIGNALED));
	return next(&a).status;
}

static struct ibv_wc carry_out(struct end *end, struct ibv_send_wr wr)
{
	struct ibv_send_wr *bad;
	wr.send_flags = IBV_SEND_SIGNALED;
	CHECK(!ibv_post_send(end->qp, &wr, &bad));
	return next(end);
}

/* Each bind gives a new key, and ends the one before. */
static void first_type(void)
{
	prepare(IBV_MW_TYPE_1);
	struct ibv_mw_bind bind = {7, IBV_SEND_SIGNALED, range};
	CHECK(!ibv_bind_mw(b.qp, mw, &bind) && expect(&b, IBV_WC_BIND_MW).wr_id == 7);
	uint32_t first = mw->rkey;
	CHECK(!write_through(first, range.addr, LENGTH) && b.bytes[START] == 9 && !b.bytes[START - 1]);
	CHECK(ibv_dereg_mr(range.mr) == EBUSY);
	CHECK(!ibv_bind_mw(b.qp, mw, &bind) && !next(&b).status && mw->rkey != first);
	CHECK(!write_through(mw->rkey, range.addr, 1));
	CHECK(write_through(first, range.addr, 1) == IBV_WC_REM_ACCESS_ERR);
	CHECK(!ibv_dealloc_mw(mw) && !ibv_dereg_mr(range.mr));
}

/* A server grants a range for one request, and either end takes the grant back. */
static void second_type(void)
{
	prepare(IBV_MW_TYPE_2);
	range.mw_access_flags |= IBV_ACCESS_ZERO_BASED;
	struct ibv_send_wr bind = {.opcode = IBV_WR_BIND_MW, .bind_mw = {mw, ibv_inc_rkey(mw->rkey), range}};
	uint32_t rkey = bind.bind_mw.rkey;
	CHECK(!carry_out(&b, bind).status && !write_through(rkey, 8, 8) && b.bytes[START + 8] == 9);
	CHECK(!post_receive(&b));
	CHECK(!carry_out(&a, (struct ibv_send_wr){.opcode = IBV_WR_SEND_WITH_INV, .invalidate_rkey = rkey}).status);
	struct ibv_wc wc = expect(&b, IBV_WC_RECV);
	CHECK(wc.wc_flags == IBV_WC_WITH_INV && wc.invalidated_rkey == rkey);

	rkey = bind.bind_mw.rkey = ibv_inc_rkey(rkey);
	CHECK(!carry_out(&b, bind).status && !write_through(rkey, 0, LENGTH));
	wc = carry_out(&b, (struct ibv_send_wr){.opcode = IBV_WR_LOCAL_INV, .invalidate_rkey = rkey});
	CHECK(!wc.status && wc.opcode == IBV_WC_LOCAL_INV && !ibv_dereg_mr(range.mr));
	CHECK(write_through(rkey, 0, 1) == IBV_WC_REM_ACCESS_ERR);
}

/* The same through `ibv_wr_*`, where a window that is still bound cannot be bound again. */
static void built(void)
{
	prepare(IBV_MW_TYPE_2);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(b.qp);
	uint32_t first = ibv_inc_rkey(mw->rkey), second = ibv_inc_rkey(first);
	ibv_wr_start(qp);
	qp->wr_flags = 0;
	ibv_wr_bind_mw(qp, mw, first, &range);
	ibv_wr_local_inv(qp, first);
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_bind_mw(qp, mw, second, &range);
	CHECK(!ibv_wr_complete(qp) && !next(&b).status && !write_through(second, range.addr, LENGTH));
	ibv_wr_start(qp);
	ibv_wr_bind_mw(qp, mw, first, &range);
	CHECK(!ibv_wr_complete(qp) && next(&b).status == IBV_WC_MW_BIND_ERR);
}

static void resize(void)
{
	struct ibv_recv_wr wr = {}, *bad;
	struct ibv_srq_attr attr;
	a = open_end();
	struct ibv_srq *srq = ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){.attr = {1, 1}});
	CHECK(srq && !ibv_post_srq_recv(srq, &wr, &bad) && ibv_post_srq_recv(srq, &wr, &bad) == ENOMEM);
	CHECK(!ibv_modify_srq(srq, &(struct ibv_srq_attr){.max_wr = 2}, IBV_SRQ_MAX_WR));
	CHECK(!ibv_post_srq_recv(srq, &wr, &bad) && ibv_post_srq_recv(srq, &wr, &bad) == ENOMEM);
	CHECK(ibv_modify_srq(srq, &(struct ibv_srq_attr){.max_wr = 1}, IBV_SRQ_MAX_WR) == EINVAL);
	CHECK(!ibv_query_srq(srq, &attr) && attr.max_wr == 2);
}

int main(int argc, char **argv)
{
	const struct test tests[] = {
		{"first_type", first_type}, {"second_type", second_type}, {"built", built},
		{"resize", resize}, {},
	};
	CHECK(argc == 2);
	return run_named(tests, argv[1]);
}
