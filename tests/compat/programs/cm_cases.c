// Cases for rdma_cm that no packaged program covers, against Debian's own headers.
//
// Usage: cm_cases CASE. Both ends are on loopback, in this process or its child.

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <rdma/rsocket.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(holds) \
  ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s (%m)\n", __LINE__, #holds), exit(1)))
#define FAILS(call, why) CHECK((call) == -1 && errno == (why))
#define SA(addr) ((struct sockaddr *)(addr))

typedef struct rdma_cm_id Id;
typedef struct rdma_event_channel Channel;

static struct sockaddr_in address(const char *text, in_port_t port) {
  return (struct sockaddr_in){AF_INET, port, {inet_addr(text)}};
}

static int has_event(Channel *channel, int wait_ms) {
  return poll(&(struct pollfd){channel->fd, POLLIN}, 1, wait_ms) == 1;
}

// The next event, which must be of this type. The copy lasts until the next call.
static struct rdma_cm_event *expect(Channel *channel, enum rdma_cm_event_type type) {
  static struct rdma_cm_event copy;
  static char data[256];
  struct rdma_cm_event *event;
  CHECK(has_event(channel, 30000) && !rdma_get_cm_event(channel, &event));
  if (event->event != type) fprintf(stderr, "got %s\n", rdma_event_str(event->event));
  CHECK(event->event == type);
  copy = *event;
  if (copy.param.conn.private_data)
    copy.param.conn.private_data =
        memcpy(data, copy.param.conn.private_data, copy.param.conn.private_data_len);
  CHECK(!rdma_ack_cm_event(event));
  return &copy;
}

static int says(struct rdma_cm_event *event, const char *text) {
  return event->param.conn.private_data_len > strlen(text) &&
         !strcmp(event->param.conn.private_data, text);
}

static Id *new_id(enum rdma_port_space space) {
  Id *id;
  Channel *channel = rdma_create_event_channel();
  CHECK(channel && !rdma_create_id(channel, &id, NULL, space));
  return id;
}

static Id *listener(enum rdma_port_space space, int backlog) {
  Id *id = new_id(space);
  struct sockaddr_in any = address("0.0.0.0", 0);
  CHECK(!rdma_bind_addr(id, SA(&any)) && !rdma_listen(id, backlog));
  return id;
}

static Id *client(enum rdma_port_space space, in_port_t port) {
  Id *id = new_id(space);
  struct sockaddr_in to = address("127.0.0.1", port);
  CHECK(!rdma_resolve_addr(id, NULL, SA(&to), 1000));
  expect(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
  CHECK(!rdma_resolve_route(id, 1000));
  expect(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
  return id;
}

static Id *with_qp(Id *id) {
  struct ibv_qp_init_attr attr = {.cap = {4, 4, 1, 1, 16}, .qp_type = id->qp_type, .sq_sig_all = 1};
  CHECK(!rdma_create_qp(id, NULL, &attr));
  return id;
}

static Id *accept_next(Id *server) {
  Id *id = with_qp(expect(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST)->id);
  CHECK(!rdma_accept(id, NULL));
  return id;
}

static void send_one(struct ibv_qp *from, struct ibv_ah *ah, Id *to) {
  static char buffer[64];
  struct ibv_mr *mr = rdma_reg_msgs(to, buffer, sizeof buffer);
  struct ibv_send_wr *bad, wr = {
      .sg_list = &(struct ibv_sge){(uintptr_t) "hello", 6}, .num_sge = 1, .opcode = IBV_WR_SEND,
      .send_flags = IBV_SEND_INLINE, .wr.ud = {ah, to->qp->qp_num, RDMA_UDP_QKEY}};
  struct ibv_wc wc;
  CHECK(mr && !rdma_post_recv(to, NULL, buffer, sizeof buffer, mr));
  CHECK(!ibv_post_send(from, &wr, &bad) && rdma_get_recv_comp(to, &wc) == 1 && !wc.status);
  CHECK(!strcmp(buffer + (ah ? sizeof(struct ibv_grh) : 0), "hello") && !rdma_dereg_mr(mr));
}

static void life_cycle(void) {
  Id *server = listener(RDMA_PS_TCP, 1);
  server->context = &server;
  Id *active = with_qp(client(RDMA_PS_TCP, rdma_get_src_port(server)));
  CHECK(!rdma_connect(active, &(struct rdma_conn_param){"ask", 4, 2, 3}));
  struct rdma_cm_event *event = expect(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
  Id *passive = event->id;
  CHECK(says(event, "ask") && event->listen_id == server && passive->context == &server);
  CHECK(event->param.conn.responder_resources == 3 && event->param.conn.initiator_depth == 2);
  CHECK(event->param.conn.qp_num == active->qp->qp_num && passive->verbs == active->verbs);
  CHECK(rdma_get_dst_port(passive) == rdma_get_src_port(active));

  // A connection needs neither its listener nor its first channel.
  Channel *first = server->channel, *second = rdma_create_event_channel();
  CHECK(!rdma_destroy_id(server));
  struct ibv_srq_init_attr srq = {.attr = {4, 1}};
  CHECK(!rdma_create_srq(passive, NULL, &srq) && with_qp(passive)->qp->srq == passive->srq);
  CHECK(!rdma_accept(passive, &(struct rdma_conn_param){"yes", 4}));
  CHECK(says(expect(active->channel, RDMA_CM_EVENT_ESTABLISHED), "yes"));
  CHECK(has_event(first, 30000) && !rdma_migrate_id(passive, second) && !has_event(first, 0));
  expect(second, RDMA_CM_EVENT_ESTABLISHED);
  send_one(active->qp, NULL, passive);

  CHECK(!rdma_disconnect(active));
  expect(second, RDMA_CM_EVENT_DISCONNECTED);
  expect(active->channel, RDMA_CM_EVENT_DISCONNECTED);
  CHECK(!rdma_disconnect(passive) && !has_event(second, 0));
  rdma_destroy_ep(passive);
  rdma_destroy_ep(active);
}

static void own_qp(void) {
  Id *server = listener(RDMA_PS_TCP, 1), *active = client(RDMA_PS_TCP, rdma_get_src_port(server));
  struct ibv_cq *cq = ibv_create_cq(active->verbs, 4, NULL, NULL, 0);
  struct ibv_qp_init_attr init = {NULL, cq, cq, .cap = {4, 4, 1, 1, 16}, .qp_type = IBV_QPT_RC};
  struct ibv_qp *qp = ibv_create_qp(ibv_alloc_pd(active->verbs), &init);
  CHECK(qp && !rdma_connect(active, &(struct rdma_conn_param){.qp_num = qp->qp_num, .rnr_retry_count = 7}));
  Id *passive = accept_next(server);
  expect(active->channel, RDMA_CM_EVENT_CONNECT_RESPONSE);
  for (int mask, state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
    struct ibv_qp_attr attr = {.qp_state = state};
    CHECK(!rdma_init_qp_attr(active, &attr, &mask) && !ibv_modify_qp(qp, &attr, mask));
  }
  CHECK(!has_event(server->channel, 0) && !rdma_establish(active));
  expect(server->channel, RDMA_CM_EVENT_ESTABLISHED);
  send_one(qp, NULL, passive);
}

static void datagrams(void) {
  Id *server = listener(RDMA_PS_UDP, 1);
  Id *active = with_qp(client(RDMA_PS_UDP, rdma_get_src_port(server)));
  CHECK(!rdma_connect(active, NULL));
  Id *passive = accept_next(server);
  struct rdma_ud_param *found = &expect(active->channel, RDMA_CM_EVENT_ESTABLISHED)->param.ud;
  CHECK(found->qp_num == passive->qp->qp_num && found->qkey == RDMA_UDP_QKEY);
  struct ibv_ah *ah = ibv_create_ah(active->pd, &found->ah_attr);
  CHECK(ah);
  send_one(active->qp, ah, passive);
}

static void rejections(void) {
  Id *server = listener(RDMA_PS_TCP, 1);
  in_port_t port = rdma_get_src_port(server);
  Id *refused = client(RDMA_PS_TCP, port), *dropped = client(RDMA_PS_TCP, port);
  CHECK(!rdma_connect(refused, NULL));
  CHECK(!rdma_reject(expect(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST)->id, "no", 3));
  struct rdma_cm_event *event = expect(refused->channel, RDMA_CM_EVENT_REJECTED);
  CHECK(event->status == 28 && says(event, "no"));

  Channel *channel = server->channel;
  CHECK(!rdma_connect(dropped, NULL) && has_event(channel, 30000));
  CHECK(!rdma_destroy_id(server) && !has_event(channel, 0));
  expect(dropped->channel, RDMA_CM_EVENT_REJECTED);

  Id *late = client(RDMA_PS_TCP, port);
  CHECK(!rdma_connect(late, NULL) && expect(late->channel, RDMA_CM_EVENT_REJECTED)->status == 8);
}

static void misuse(void) {
  Id *server = listener(RDMA_PS_TCP, 1), *id = new_id(RDMA_PS_TCP), *other;
  struct sockaddr_in taken = address("127.0.0.1", rdma_get_src_port(server));
  struct sockaddr_in no_plane = address("127.9.9.9", 0);
  struct rdma_cm_event *event;
  CHECK(!bind(socket(AF_INET, SOCK_STREAM, 0), SA(&taken), sizeof taken));
  FAILS(rdma_bind_addr(id, SA(&taken)), EADDRINUSE);
  FAILS(rdma_bind_addr(id, SA(&no_plane)), ENODEV);
  FAILS(rdma_bind_addr(id, &(struct sockaddr){AF_UNIX}), EAFNOSUPPORT);
  FAILS(rdma_resolve_route(id, 1000), EINVAL);
  FAILS(rdma_connect(id, NULL), EINVAL);
  FAILS(rdma_accept(server, NULL), EINVAL);
  FAILS(rdma_disconnect(id), EINVAL);
  FAILS(rdma_listen(NULL, 1), EINVAL);
  FAILS(rdma_get_request(server, &other), EINVAL);
  FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, "long", 4), EINVAL);
  FAILS(rdma_join_multicast(id, SA(&taken), NULL), EOPNOTSUPP);
  FAILS(rsocket(AF_INET, SOCK_STREAM, 0), EOPNOTSUPP);
  CHECK(!fcntl(id->channel->fd, F_SETFL, O_NONBLOCK));
  FAILS(rdma_get_cm_event(id->channel, &event), EAGAIN);
  char data[57] = "";
  other = client(RDMA_PS_TCP, taken.sin_port);
  FAILS(rdma_connect(other, &(struct rdma_conn_param){data, sizeof data}), EINVAL);

  struct rdma_addrinfo *info;
  CHECK(rdma_getaddrinfo("a.b", "1", &(struct rdma_addrinfo){RAI_NUMERICHOST}, &info) == EAI_NONAME);
  int count;
  struct ibv_context **devices = rdma_get_devices(&count);
  CHECK(devices && count == 1 && devices[0] == other->verbs && !devices[1]);
  rdma_free_devices(devices);
}

// Junk and a full backlog delay nobody for good.
static void crowd(void) {
  Id *server = listener(RDMA_PS_TCP, 2), *clients[8];
  struct sockaddr_in to = address("127.0.0.1", rdma_get_src_port(server));
  int junk = socket(AF_INET, SOCK_DGRAM, 0);
  char bytes[900] = "MRCM\1\0tokentok\1";
  for (size_t len = 0; len < sizeof bytes; len++) sendto(junk, bytes, len, 0, SA(&to), sizeof to);
  for (int i = 0; i < 8; i++)
    CHECK(!rdma_connect(clients[i] = client(RDMA_PS_TCP, to.sin_port), NULL));
  Channel *channel = server->channel;
  for (int i = 0; i < 8; i++)
    CHECK(!rdma_reject(expect(channel, RDMA_CM_EVENT_CONNECT_REQUEST)->id, NULL, 0));
  for (int i = 0; i < 8; i++)
    CHECK(expect(clients[i]->channel, RDMA_CM_EVENT_REJECTED)->status == 28);
  CHECK(!has_event(channel, 0));
}

// Returns once the listener at `to` has handled all that was sent to it before. It does so in
// order, and answers a message about a connection that does not exist.
static void await_listener(struct sockaddr_in to) {
  int asker = socket(AF_INET, SOCK_DGRAM, 0), tries = 0;
  char ready[15] = "MRCM\1\0tokentok\4";
  do CHECK(tries++ < 300 && sendto(asker, ready, sizeof ready, 0, SA(&to), sizeof to) > 0);
  while (poll(&(struct pollfd){asker, POLLIN}, 1, 100) != 1);
  close(asker);
}

// However long a backlog is asked for, 1024 requests wait to be fetched.
static void longest_backlog(void) {
  Id *server = listener(RDMA_PS_TCP, 5000);
  struct sockaddr_in to = address("127.0.0.1", rdma_get_src_port(server));
  // Real clients would repeat their requests, so catch one, and send it once under each token.
  struct sockaddr_in own = address("127.0.0.1", 0);
  int sender = socket(AF_INET, SOCK_DGRAM, 0);
  CHECK(!bind(sender, SA(&own), sizeof own));
  CHECK(!getsockname(sender, SA(&own), &(socklen_t){sizeof own}));
  CHECK(!rdma_connect(client(RDMA_PS_TCP, own.sin_port), NULL));
  char request[640];
  ssize_t len = recv(sender, request, sizeof request, 0);
  for (uint64_t token = 1; token <= 1025; token++) {
    memcpy(request + 6, &token, sizeof token);
    CHECK(sendto(sender, request, len, 0, SA(&to), sizeof to) == len);
    if (token % 25 == 0) await_listener(to);
  }
  for (int i = 0; i < 1024; i++) expect(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
  CHECK(!has_event(server->channel, 0));
}

static long millis(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

// Messages about connections that do not exist draw a burst of answers, then one a millisecond.
static void trickle(void) {
  Id *server = listener(RDMA_PS_TCP, 1);
  struct sockaddr_in to = address("127.0.0.1", rdma_get_src_port(server));
  int stray = socket(AF_INET, SOCK_DGRAM, 0), answers = 0;
  char ready[15] = "MRCM\1\0tokentok\4", answer[64];
  long start = millis();
  for (int i = 1; i <= 5000; i++) {
    CHECK(sendto(stray, ready, sizeof ready, 0, SA(&to), sizeof to) == sizeof ready);
    if (i % 50) continue;
    poll(&(struct pollfd){stray, POLLIN}, 1, answers ? 1 : 30000);
    while (recv(stray, answer, sizeof answer, MSG_DONTWAIT) > 0) answers++;
  }
  CHECK(answers > 0 && answers <= 258 + millis() - start);
}

// A peer behind NAT writes from another address than it names, and only to the listener's port.
// That port outlives the listener, but not the connection.
static void behind_nat(void) {
  Id *server = listener(RDMA_PS_TCP, 1), *next = new_id(RDMA_PS_TCP);
  struct sockaddr_in to = address("127.0.0.1", rdma_get_src_port(server));
  struct sockaddr_in named = address("127.0.0.2", 0);
  int inside = socket(AF_INET, SOCK_DGRAM, 0), outside = socket(AF_INET, SOCK_DGRAM, 0);
  CHECK(!bind(inside, SA(&named), sizeof named) && !connect(outside, SA(&to), sizeof to));
  CHECK(!getsockname(inside, SA(&named), &(socklen_t){sizeof named}));
  // The header, the offer, its endpoint and that one's plane, as in docs/wire.md.
  char request[] = "MRCM\1\0tokentok\1" "\0\1\4\0\1\1\0\7\7\0\0\0" "\1\1pp\0\0\0\x20\0\0\0\0"
                   "\0\0\0\0\0\0\0\0\0\0\xff\xff\x7f\0\0\2";
  memcpy(request + 29, &named.sin_port, 2);
  CHECK(send(outside, request, sizeof request - 1, 0) > 0);
  Channel *channel = accept_next(server)->channel;
  CHECK(!rdma_destroy_id(server) && send(outside, "MRCM\1\0tokentok\4", 15, 0) > 0);
  expect(channel, RDMA_CM_EVENT_ESTABLISHED);
  CHECK(send(outside, "MRCM\1\0tokentok\6", 15, 0) > 0);
  expect(channel, RDMA_CM_EVENT_DISCONNECTED);
  for (long start = millis(); rdma_bind_addr(next, SA(&to)); usleep(50000))
    CHECK(errno == EADDRINUSE && millis() - start < 30000);
}

// Each try has one more descriptor, so none would succeed if a failure lasted or leaked one.
static void few_files(void) {
  struct rlimit limit;
  CHECK(!getrlimit(RLIMIT_NOFILE, &limit));
  limit.rlim_cur = 3;
  CHECK(!setrlimit(RLIMIT_NOFILE, &limit) && access("/sys/class/infiniband/metaroce0", F_OK));
  while (!setrlimit(RLIMIT_NOFILE, &limit) && !rdma_create_event_channel())
    CHECK(++limit.rlim_cur < 500);
  CHECK(limit.rlim_cur > 3);
  limit.rlim_cur = 1000;
  CHECK(!setrlimit(RLIMIT_NOFILE, &limit) && !access("/sys/class/infiniband/metaroce0", F_OK));
  life_cycle();
}

// A killed peer's host refuses our messages. A stopped peer only falls silent.
// With a timeout of zero, that is no reason to give up.
static void lose_peer(int signal, int for_ever) {
  int told[2];
  in_port_t port;
  CHECK(!pipe(told));
  pid_t child = fork();
  if (!child) {
    alarm(60);
    Id *server = listener(RDMA_PS_TCP, 1);
    port = rdma_get_src_port(server);
    CHECK(write(told[1], &port, sizeof port) == sizeof port);
    accept_next(server);
    pause();
  }
  CHECK(read(told[0], &port, sizeof port) == sizeof port);
  Id *id = with_qp(client(RDMA_PS_TCP, port));
  CHECK(!for_ever || !rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, "", 1));
  CHECK(!rdma_connect(id, NULL));
  expect(id->channel, RDMA_CM_EVENT_ESTABLISHED);
  kill(child, signal);
  int waited = !for_ever || !has_event(id->channel, 12000);
  if (for_ever) kill(child, SIGKILL);
  int noticed = has_event(id->channel, 30000);
  CHECK(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child && noticed && waited);
  expect(id->channel, RDMA_CM_EVENT_DISCONNECTED);
}

// Programs bind loopback addresses to probe, and each family's wildcard in turn. The caller has
// made the only plane an IPv4 address that is not a loopback one.
static void any_address(void) {
  Id *four = new_id(RDMA_PS_TCP), *six = new_id(RDMA_PS_TCP), *probe = new_id(RDMA_PS_TCP);
  struct sockaddr_in any = address("0.0.0.0", 0), local = address("127.0.0.1", 0);
  CHECK(!rdma_bind_addr(four, SA(&any)) && !rdma_listen(four, 1));
  struct sockaddr_in6 any6 = {AF_INET6, rdma_get_src_port(four)};
  CHECK(!rdma_set_option(six, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &(int){1}, sizeof(int)));
  CHECK(!rdma_bind_addr(six, SA(&any6)) && !rdma_listen(six, 1));
  CHECK(!rdma_bind_addr(probe, SA(&local)) && !probe->verbs && !rdma_listen(probe, 1));
  for (Id *server = four; server; server = server == four ? probe : NULL) {
    Id *active = with_qp(client(RDMA_PS_TCP, rdma_get_src_port(server)));
    CHECK(!rdma_connect(active, NULL));
    accept_next(server);
    expect(active->channel, RDMA_CM_EVENT_ESTABLISHED);
  }
}

static void *await_request(void *id) {
  rdma_get_request(id, &(Id *){NULL});
  return NULL;
}

static void *await_reply(void *id) {
  rdma_connect(id, NULL);
  return NULL;
}

// The calls of a synchronous id wait, so a thread can be cancelled in them.
static void cancelled(void) {
  Id *ids[] = {listener(RDMA_PS_TCP, 1), client(RDMA_PS_TCP, rdma_get_src_port(listener(RDMA_PS_TCP, 1)))};
  for (int i = 0; i < 2; i++) {
    pthread_t thread;
    void *result;
    CHECK(!rdma_migrate_id(ids[i], NULL));
    CHECK(!pthread_create(&thread, NULL, i ? await_reply : await_request, ids[i]) && !usleep(20000));
    CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
    CHECK(!rdma_destroy_id(ids[i]));
  }
}

int main(int argc, char **argv) {
  CHECK(argc == 2);
  if (!strcmp(argv[1], "life-cycle")) life_cycle();
  else if (!strcmp(argv[1], "own-qp")) own_qp();
  else if (!strcmp(argv[1], "datagrams")) datagrams();
  else if (!strcmp(argv[1], "rejections")) rejections();
  else if (!strcmp(argv[1], "misuse")) misuse();
  else if (!strcmp(argv[1], "crowd")) crowd();
  else if (!strcmp(argv[1], "longest-backlog")) longest_backlog();
  else if (!strcmp(argv[1], "trickle")) trickle();
  else if (!strcmp(argv[1], "killed-peer")) lose_peer(SIGKILL, 0);
  else if (!strcmp(argv[1], "stopped-peer")) lose_peer(SIGSTOP, 0);
  else if (!strcmp(argv[1], "breakpoint")) lose_peer(SIGSTOP, 1);
  else if (!strcmp(argv[1], "any-address")) any_address();
  else if (!strcmp(argv[1], "cancelled")) cancelled();
  else if (!strcmp(argv[1], "behind-nat")) behind_nat();
  else if (!strcmp(argv[1], "few-files")) few_files();
  else CHECK(!"a known case");
  puts("passed");
}
