/* Answers a datagram with an address handle that is made from its completion. */
#include <assert.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <string.h>

enum { QKEY = 0x1234, GRH = sizeof(struct ibv_grh) };

static _Alignas(struct ibv_grh) char room[GRH + 8];

static struct ibv_qp *ready_qp(struct ibv_pd *pd, struct ibv_cq *cq) {
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_UD, .cap = {4, 4, 1, 1, 8}};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY};
    assert(qp);
    assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
    attr.qp_state = IBV_QPS_RTR;
    assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
    attr.qp_state = IBV_QPS_RTS;
    assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
    return qp;
}

static int post(struct ibv_qp *qp, enum ibv_wr_opcode opcode, struct ibv_ah *ah, uint32_t to) {
    struct ibv_sge data = {(uintptr_t) "hello", 6, 0};
    struct ibv_send_wr *bad, wr = {.sg_list = &data, .num_sge = 1, .opcode = opcode,
                                   .send_flags = IBV_SEND_INLINE, .wr.ud = {ah, to, QKEY}};
    return ibv_post_send(qp, &wr, &bad);
}

static struct ibv_wc transfer(struct ibv_qp *from, struct ibv_ah *ah, struct ibv_qp *to,
                              struct ibv_mr *mr, int class) {
    struct ibv_sge sge = {(uintptr_t)room, sizeof room, mr->lkey};
    struct ibv_recv_wr *bad, receive = {.sg_list = &sge, .num_sge = 1};
    struct ibv_wc wc;
    memset(room, 0, sizeof room);
    assert(!ibv_post_recv(to, &receive, &bad) && !post(from, IBV_WR_SEND, ah, to->qp_num));
    while (ibv_poll_cq(to->recv_cq, 1, &wc) == 0) {}
    assert(wc.status == IBV_WC_SUCCESS && wc.wc_flags == IBV_WC_GRH && wc.src_qp == from->qp_num);
    /* UCX reads from `sl` that the header is IPv4's, and the traffic class from that header. */
    assert(wc.sl == 2 && (room[GRH - 19] & 0xfc) == class);
    assert(wc.byte_len == GRH + 6 && !strcmp(room + GRH, "hello"));
    return wc;
}

int main(void) {
    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 8, NULL, NULL, 0);
    struct ibv_mr *mr = ibv_reg_mr(pd, room, sizeof room, IBV_ACCESS_LOCAL_WRITE);
    struct ibv_qp *a = ready_qp(pd, cq), *b = ready_qp(pd, cq);
    struct ibv_port_attr port;
    assert(!ibv_query_port(context, 1, &port));

    /* The last plane, which in the lab is not the first. */
    struct ibv_ah_attr way = {.grh.traffic_class = 0x68, .is_global = 1, .port_num = 1}, back;
    way.grh.sgid_index = port.gid_tbl_len - 1;
    assert(!ibv_query_gid(context, 1, way.grh.sgid_index, &way.grh.dgid));
    struct ibv_ah *ah = ibv_create_ah(pd, &way);
    assert(ah);
    assert(post(a, IBV_WR_SEND, NULL, b->qp_num) == EINVAL);

    struct ibv_wc wc = transfer(a, ah, b, mr, 0x68);
    assert(!ibv_init_ah_from_wc(context, 1, &wc, (struct ibv_grh *)room, &back));
    assert(back.grh.sgid_index == way.grh.sgid_index && !memcmp(&back.grh.dgid, &way.grh.dgid, 16));
    transfer(b, ibv_create_ah_from_wc(pd, &wc, (struct ibv_grh *)room, 1), a, mr, 0);

    /* A request that is no datagram fails as with a NIC: in a completion. */
    assert(!post(a, IBV_WR_RDMA_WRITE, ah, b->qp_num));
    while (ibv_poll_cq(cq, 1, &wc) == 0) {}
    assert(wc.status == IBV_WC_LOC_QP_OP_ERR);
    return ibv_destroy_ah(ah);
}
