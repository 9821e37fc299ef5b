/* The rules of verbs, and chapter 10, between two contexts of one process: one_process TEST */
#include "pair.h"

static void refusals(void)
{
	introduce();
	CHECK(post_receive(&a) == EINVAL);
	CHECK(step(&a, IBV_QPS_RTS, 0, 0, 0) == EINVAL);
	CHECK(step(&a, IBV_QPS_INIT, 0, 0, IBV_QP_PORT) == EINVAL);
	CHECK(step(&a, IBV_QPS_INIT, 0, IBV_QP_QKEY, 0) == EINVAL);
	CHECK(!step(&a, IBV_QPS_INIT, 0, 0, 0));
	CHECK(post(&a, IBV_WR_SEND, 1, 0) == EINVAL);
	CHECK(step(&a, IBV_QPS_RTR, 7, 0, 0) == EINVAL);
	CHECK(step(&a, IBV_QPS_RTR, IBV_MTU_1024, 0, IBV_QP_AV) == EINVAL);
	CHECK(step(&a, IBV_QPS_RTR, IBV_MTU_1024, IBV_QP_ALT_PATH, 0) == EOPNOTSUPP);
	CHECK(a.qp->state == IBV_QPS_INIT && !step(&a, IBV_QPS_RESET, 0, 0, 0));
	connect_both(IBV_MTU_1024);
	CHECK(post(&a, IBV_WR_TSO, 1, 0) == EOPNOTSUPP);
	CHECK(post(&a, IBV_WR_SEND, SIZE, IBV_SEND_INLINE) == EINVAL);

	uint8_t *pages = mmap(NULL, 1 << 17, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(!munmap(pages + (1 << 16), 1 << 16));
	CHECK(!ibv_reg_mr(a.pd, pages, 1 << 17, 0) && errno == EFAULT);
	CHECK(!ibv_reg_mr(a.pd, a.bytes, 8, IBV_ACCESS_REMOTE_WRITE) && errno == EINVAL);
	CHECK(!ibv_reg_mr(a.pd, a.bytes, 8, IBV_ACCESS_ON_DEMAND) && errno == EOPNOTSUPP);
	CHECK(!ibv_create_cq(a.context, 0, NULL, NULL, 0) && errno == EINVAL);
	CHECK(!ibv_alloc_pd(NULL) && errno == EINVAL);

	CHECK(ibv_dealloc_pd(a.pd) == EBUSY && ibv_destroy_cq(a.cq) == EBUSY);
	CHECK(!ibv_destroy_qp(a.qp) && ibv_destroy_comp_channel(a.channel) == EBUSY);
	CHECK(!ibv_destroy_cq(a.cq) && !ibv_destroy_comp_channel(a.channel));
	CHECK(!ibv_dereg_mr(a.mr) && !ibv_dealloc_pd(a.pd) && !ibv_close_device(a.context));
	CHECK(ibv_dealloc_pd(a.pd) == EINVAL && ibv_close_device(a.context) == -1);
}

/* A slot is free once its completion, or a later one, has been polled. */
static void slots(void)
{
	introduce();
	connect_both(IBV_MTU_1024);
	for (int i = 1; i <= DEPTH; i++) {
		CHECK(!post_receive(&b));
		CHECK(!post(&a, IBV_WR_SEND, i, i == DEPTH ? IBV_SEND_SIGNALED : 0));
	}
	CHECK(post_receive(&b) == ENOMEM);
	for (int i = 1; i <= DEPTH; i++)
		CHECK(expect(&b, IBV_WC_RECV).byte_len == i);
	CHECK(post(&a, IBV_WR_SEND, 1, 0) == ENOMEM);
	CHECK(expect(&a, IBV_WC_SEND).wr_id == DEPTH);
	for (int i = 1; i <= DEPTH; i++)
		CHECK(!post(&a, IBV_WR_SEND, i, 0));
	CHECK(!step(&a, IBV_QPS_ERR, 0, 0, 0) && next(&a).status == IBV_WC_WR_FLUSH_ERR);
	CHECK(!step(&a, IBV_QPS_RESET, 0, 0, 0) && is_empty(&a));
}

/* Completions go with their queue pair, so that they cannot overflow a queue that others share. */
static void leftovers(void)
{
	struct ibv_wc wcs[4 * DEPTH];
	introduce();
	for (int round = 0; round < 12; round++) {
		struct ibv_qp_init_attr_ex init = queues(&a);
		if (round < 6)
			CHECK(!step(&a, IBV_QPS_RESET, 0, 0, 0));
		else
			CHECK(!ibv_destroy_qp(a.qp) && (a.qp = ibv_create_qp_ex(a.context, &init)));
		CHECK(!step(&a, IBV_QPS_INIT, 0, 0, 0));
		for (int i = 0; i < DEPTH; i++)
			CHECK(!post_receive(&a));
		CHECK(!step(&a, IBV_QPS_ERR, 0, 0, 0));
	}
	CHECK(ibv_poll_cq(a.cq, 4 * DEPTH, wcs) == DEPTH);
}

/* The limit of a shared queue allows for the receives that went with a queue pair. */
static void shared_limit(void)
{
	struct ibv_async_event event;
	introduce();
	struct ibv_srq *srq = ibv_create_srq(b.pd, &(struct ibv_srq_init_attr){.attr = {4, 1}});
	struct ibv_recv_wr *bad;
	for (int i = 0; i < 4; i++)
		CHECK(srq && !ibv_post_srq_recv(srq, &(struct ibv_recv_wr){}, &bad));
	CHECK(!ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 3}, IBV_SRQ_LIMIT));
	for (int round = 0; round < 2; round++) {
		struct ibv_qp_init_attr_ex init = queues(&b);
		init.srq = srq;
		CHECK(!ibv_destroy_qp(b.qp) && (b.qp = ibv_create_qp_ex(b.context, &init)));
		a.peer.qp_num = b.qp->qp_num;
		CHECK(!step(&a, IBV_QPS_RESET, 0, 0, 0));
		connect_both(IBV_MTU_1024);
		CHECK(!post(&a, IBV_WR_SEND, 0, IBV_SEND_SIGNALED));
		expect(&a, IBV_WC_SEND);
	}
	expect(&b, IBV_WC_RECV);
	CHECK(!fcntl(b.context->async_fd, F_SETFL, O_NONBLOCK) && !ibv_get_async_event(b.context, &event));
	CHECK(event.event_type == IBV_EVENT_SRQ_LIMIT_REACHED && event.element.srq == srq);
	ibv_ack_async_event(&event);
}

static void events(void)
{
	struct ibv_async_event event;
	introduce();
	connect_both(IBV_MTU_1024);
	struct pollfd fd = {b.context->async_fd, POLLIN};
	CHECK(!fcntl(fd.fd, F_SETFL, O_NONBLOCK));
	CHECK(ibv_get_async_event(b.context, &event) == -1 && errno == EAGAIN);
	a.peer.rkey ^= 1;
	CHECK(!post(&a, IBV_WR_RDMA_WRITE, 8, 0) && next(&a).status == IBV_WC_REM_ACCESS_ERR);
	CHECK(poll(&fd, 1, -1) == 1 && !ibv_get_async_event(b.context, &event));
	CHECK(event.event_type == IBV_EVENT_QP_ACCESS_ERR && event.element.qp == b.qp);
	ibv_ack_async_event(&event);
	CHECK(poll(&fd, 1, 0) == 0 && !ibv_destroy_qp(b.qp));
}

static void extended(void)
{
	introduce();
	struct ibv_mr *moved = ibv_reg_mr_iova(b.pd, b.bytes, SIZE, 4096, RIGHTS);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	connect_both(IBV_MTU_1024);
	CHECK(moved && qp && !post_receive(&b));
	((uint64_t *)b.bytes)[1] = 40;
	ibv_wr_start(qp);
	ibv_wr_send(qp);
	ibv_wr_abort(qp);
	ibv_wr_start(qp);
	qp->wr_flags = 0;
	ibv_wr_send(qp);
	ibv_wr_set_inline_data_list(qp, 2, (struct ibv_data_buf[]){{"he", 2}, {"llo", 4}});
	qp->wr_id = 7, qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_atomic_fetch_add(qp, moved->rkey, 4096 + 8, 2);
	ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.bytes, 8);
	CHECK(!ibv_wr_complete(qp));
	CHECK(expect(&b, IBV_WC_RECV).byte_len == 6 && !strcmp((char *)b.bytes, "hello"));
	CHECK(expect(&a, IBV_WC_FETCH_ADD).wr_id == 7);
	CHECK(*(uint64_t *)a.bytes == 40 && ((uint64_t *)b.bytes)[1] == 42);
}

/* Tag 3 has its own sequence numbers, and is not held up by tag 0. The MTU is 8192. */
static void tags(void)
{
	introduce();
	struct end tagged[] = {a, b};
	for (struct end *end = tagged; end < tagged + 2; end++) {
		struct ibv_qp_init_attr_ex init = queues(end);
		struct ibv_qp *first = end->qp;
		struct ibv_qp_attr psns = {.rq_psn = 0x12345678, .sq_psn = 0x12345678};
		CHECK((end->qp = metaroce_create_tag(first, 3, &init)));
		CHECK(!metaroce_create_tag(first, 3, &init) && errno == EINVAL);
		CHECK(!step(end, IBV_QPS_INIT, 0, 0, 0) && !metaroce_create_tag(first, 4, &init));
		CHECK(!ibv_modify_qp(end->qp, &psns, IBV_QP_RQ_PSN | IBV_QP_SQ_PSN));
	}
	connect_both(METAROCE_MTU_8192);
	uint64_t before, after;
	CHECK(!post_receive(&tagged[1]) && !post(&a, IBV_WR_SEND, 1, 0));
	CHECK(!post(&tagged[0], IBV_WR_SEND, SIZE, 0));
	struct ibv_wc wc = expect(&b, IBV_WC_RECV);
	CHECK(metaroce_tag_of(wc.qp_num) == 3 && wc.qp_num == tagged[1].qp->qp_num);
	CHECK(wc.byte_len == SIZE && !metaroce_counter(b.context, "bytes_received", &before));
	CHECK(before >= SIZE && metaroce_counter(b.context, "nonsense", &after) == ENOENT);
	CHECK(!post_receive(&b) && metaroce_tag_of(expect(&b, IBV_WC_RECV).qp_num) == 0);
}

/* One end lists a pair for each of its two planes, and the other fills the pools. */
static void vectors(void)
{
	introduce();
	CHECK(!step(&a, IBV_QPS_INIT, 0, 0, 0) && !step(&b, IBV_QPS_INIT, 0, 0, 0));
	for (int plane = 0; plane < 2; plane++) {
		struct ibv_qp_attr attr = {.ah_attr = {{.sgid_index = plane}, .is_global = 1, .port_num = 1}};
		struct ibv_qp_attr source = attr;
		memset(&source.ah_attr.grh.dgid, 0xff, sizeof(union ibv_gid));
		CHECK(!ibv_query_gid(a.context, 1, plane, &attr.ah_attr.grh.dgid));
		CHECK(!ibv_modify_qp(a.qp, &attr, IBV_QP_AV));
		CHECK(ibv_modify_qp(a.qp, &source, IBV_QP_AV) == EINVAL);
		attr.ah_attr.port_num = attr.ah_attr.grh.sgid_index = METAROCE_DGID_POOL;
		CHECK(!ibv_modify_qp(b.qp, &source, IBV_QP_AV) && !ibv_modify_qp(b.qp, &attr, IBV_QP_AV));
	}
	for (enum ibv_qp_state state = IBV_QPS_RTR; state <= IBV_QPS_RTS; state++)
		CHECK(!step(&a, state, IBV_MTU_1024, 0, IBV_QP_AV) && !step(&b, state, IBV_MTU_1024, 0, IBV_QP_AV));
	memset(b.bytes, 9, SIZE);
	CHECK(!post(&a, IBV_WR_RDMA_READ, SIZE, IBV_SEND_SIGNALED));
	expect(&a, IBV_WC_RDMA_READ);
	CHECK(!memcmp(a.bytes, b.bytes, SIZE));
}

/* Everything is destroyed with work and events outstanding, and the second round forgets the first. */
static void tidy(void)
{
	for (int round = 0; round < 2; round++) {
		slots();
		CHECK(!ibv_req_notify_cq(b.cq, 0) && !post_receive(&b) && !step(&b, IBV_QPS_ERR, 0, 0, 0));
		for (struct end *end = &a; end; end = end == &a ? &b : NULL) {
			CHECK(!ibv_destroy_qp(end->qp) && !ibv_destroy_cq(end->cq));
			CHECK(!ibv_destroy_comp_channel(end->channel) && !ibv_dereg_mr(end->mr));
			CHECK(!ibv_dealloc_pd(end->pd) && !ibv_close_device(end->context));
			free(end->bytes);
		}
	}
}

/* A message of the length that the port reports goes through, even with the least MTU. */
static void reported(void)
{
	struct ibv_port_attr port;
	introduce();
	CHECK(!ibv_query_port(a.context, 1, &port));
	for (struct end *end = &a; end; end = end == &a ? &b : NULL) {
		CHECK((end->bytes = calloc(1, port.max_msg_sz)));
		CHECK((end->mr = ibv_reg_mr(end->pd, end->bytes, port.max_msg_sz, RIGHTS)));
	}
	a.peer.addr = (uintptr_t)b.bytes, a.peer.rkey = b.mr->rkey;
	a.bytes[port.max_msg_sz - 1] = 7;
	connect_both(IBV_MTU_256);
	CHECK(!post(&a, IBV_WR_RDMA_WRITE, port.max_msg_sz, IBV_SEND_SIGNALED));
	expect(&a, IBV_WC_RDMA_WRITE);
	CHECK(b.bytes[port.max_msg_sz - 1] == 7);
}

/* The port's MTU works over a route that carries less, which the caller has arranged. */
static void narrow_route(void)
{
	struct ibv_port_attr port;
	introduce();
	CHECK(!ibv_query_port(a.context, 1, &port) && port.active_mtu == IBV_MTU_4096);
	CHECK(!step(&a, IBV_QPS_INIT, 0, 0, 0) && step(&a, IBV_QPS_RTR, METAROCE_MTU_8192, 0, 0) == EINVAL);
	CHECK(!step(&a, IBV_QPS_RESET, 0, 0, 0));
	connect_both(port.active_mtu);
	memset(a.bytes, 9, SIZE);
	CHECK(!post_receive(&b) && !post(&a, IBV_WR_SEND, SIZE, 0));
	CHECK(expect(&b, IBV_WC_RECV).byte_len == SIZE && !memcmp(a.bytes, b.bytes, SIZE));
}

static void reregistration(void)
{
	introduce();
	connect_both(IBV_MTU_1024);
	CHECK(ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, b.bytes, 0, 0) == IBV_REREG_MR_ERR_INPUT);
	CHECK(ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_WRITE) ==
	      IBV_REREG_MR_ERR_CMD);
	CHECK(!post(&a, IBV_WR_RDMA_WRITE, 8, IBV_SEND_SIGNALED));
	expect(&a, IBV_WC_RDMA_WRITE);
	CHECK(!ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_MW_BIND));
	CHECK(!post(&a, IBV_WR_RDMA_WRITE, 8, 0) && next(&a).status == IBV_WC_REM_ACCESS_ERR);
}

/* What a NIC finds only after the post fails in its turn, in a completion. */
static void late_faults(void)
{
	introduce();
	connect_both(IBV_MTU_1024);
	CHECK(!post(&a, IBV_WR_RDMA_WRITE, 8, IBV_SEND_SIGNALED));
	CHECK(!post(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 9, 0) && !post(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 7, 0));
	expect(&a, IBV_WC_RDMA_WRITE);
	struct ibv_wc wc = next(&a);
	CHECK(wc.status == IBV_WC_LOC_LEN_ERR && wc.wr_id == 9 && next(&a).status == IBV_WC_WR_FLUSH_ERR);
}

/* The ways to register that are newer than the installed header. */
static void newer_calls(void)
{
	struct { size_t length; int access; uint64_t comp_mask, iova; void *addr; } attr;
	void *(*alloc_buf)(struct ibv_pd *, size_t, void **) = dlsym(NULL, "ibv_alloc_buf"), *buf;
	void (*free_buf)(void *) = dlsym(NULL, "ibv_free_buf");
	struct ibv_mr *(*reg_buf_mr)(struct ibv_pd *, void *, void *, size_t, int) = dlsym(NULL, "ibv_reg_buf_mr");
	struct ibv_mr *(*reg_mr_ex)(struct ibv_pd *, void *) = dlsym(NULL, "ibv_reg_mr_ex"), *moved;
	introduce();
	connect_both(IBV_MTU_1024);
	CHECK((a.bytes = alloc_buf(a.pd, SIZE, &buf)) && (uintptr_t)a.bytes % getpagesize() == 0);
	CHECK(!reg_buf_mr(a.pd, buf, a.bytes + 1, SIZE, RIGHTS) && errno == EINVAL);
	CHECK((a.mr = reg_buf_mr(a.pd, buf, a.bytes, SIZE, RIGHTS)));
	attr = (typeof(attr)){SIZE, RIGHTS, .comp_mask = 3, .iova = 4096, b.bytes};
	CHECK((moved = reg_mr_ex(b.pd, &attr)));
	a.peer.addr = 4096, a.peer.rkey = moved->rkey;
	memset(a.bytes, 9, SIZE);
	CHECK(!post(&a, IBV_WR_RDMA_WRITE, SIZE, IBV_SEND_SIGNALED));
	expect(&a, IBV_WC_RDMA_WRITE);
	CHECK(!memcmp(a.bytes, b.bytes, SIZE) && !ibv_dereg_mr(a.mr));
	free_buf(buf);
}

/* An IPv4 plane leads to no IPv6 address. */
static void unreachable(void)
{
	introduce();
	a.peer.gid = (union ibv_gid){.raw = {[15] = 1}};
	CHECK(!step(&a, IBV_QPS_INIT, 0, 0, 0));
	CHECK(step(&a, IBV_QPS_RTR, IBV_MTU_1024, 0, 0) == ENETUNREACH);
}

int main(int argc, char **argv)
{
	const struct test tests[] = {
		{"refusals", refusals}, {"slots", slots}, {"events", events}, {"extended", extended},
		{"tags", tags}, {"vectors", vectors}, {"unreachable", unreachable},
		{"leftovers", leftovers}, {"shared_limit", shared_limit}, {"tidy", tidy}, {"reported", reported},
		{"narrow_route", narrow_route}, {"reregistration", reregistration}, {"late_faults", late_faults},
		{"newer_calls", newer_calls}, {},
	};
	CHECK(argc == 2);
	return run_named(tests, argv[1]);
}
