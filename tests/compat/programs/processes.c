/* Forks, exits, cancelled threads and absent peers: processes TEST */
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "pair.h"

/* A child can drop what it inherits, or exit with it, and the parent's objects go on working. */
static void forks(void)
{
	introduce();
	connect_both(IBV_MTU_1024);
	if (!fork()) {
		CHECK(post(&a, IBV_WR_SEND, 1, 0) == EIO);
		CHECK(!ibv_destroy_qp(a.qp) && !ibv_close_device(a.context));
		introduce();
		connect_both(IBV_MTU_1024);
		exchange();
		exit(0);
	}
	reap(1);
	exchange();
}

/* Workers that inherit an open context each get their own events on its descriptor, and no others. */
static void preforked(void)
{
	struct ibv_context *inherited = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct pollfd fd = {inherited->async_fd, POLLIN};
	struct ibv_async_event event;
	int ready[2], go[2];
	char byte;
	CHECK(!fcntl(fd.fd, F_SETFL, O_NONBLOCK) && !pipe(ready) && !pipe(go));
	for (int worker = 0; worker < 2; worker++) {
		if (fork())
			continue;
		a = open_end(), b = end_on(inherited);
		a.peer = b.own, b.peer = a.own, a.peer.rkey ^= 1;
		connect_both(IBV_MTU_1024);
		CHECK(poll(&fd, 1, 0) == 0 && ibv_get_async_event(inherited, &event) && errno == EAGAIN);
		CHECK(!post(&a, IBV_WR_RDMA_WRITE, 8, 0) && poll(&fd, 1, -1) == 1);
		CHECK(write(ready[1], "", 1) == 1 && read(go[0], &byte, 1) == 1);
		CHECK(!ibv_get_async_event(inherited, &event) && event.element.qp == b.qp && poll(&fd, 1, 0) == 0);
		exit(0);
	}
	CHECK(read(ready[0], &byte, 1) == 1 && read(ready[0], &byte, 1) == 1);
	CHECK(poll(&fd, 1, 0) == 0 && write(go[1], "go", 2) == 2);
	reap(2);
}

static void leave(int signal)
{
	exit(0);
}

/* A signal handler exits, most likely from within a poll. */
static void interrupted(void)
{
	introduce();
	connect_both(IBV_MTU_1024);
	signal(SIGALRM, leave);
	ualarm(50000, 0);
	for (;;)
		CHECK(is_empty(&a));
}

static atomic_int rounds;

static void *await_completion(void *unused)
{
	for (rounds++;;)
		next(&a);
}

static void *await_event(void *unused)
{
	for (rounds++;;)
		ibv_get_async_event(a.context, &(struct ibv_async_event){});
}

static void *only_poll(void *unused)
{
	for (;; rounds++)
		is_empty(&a);
}

static void *poll_asynchronously(void *unused)
{
	pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
	return only_poll(NULL);
}

static void *keep_writing(void *unused)
{
	for (;; rounds++) {
		struct ibv_wc wc;
		CHECK(!post(&a, IBV_WR_RDMA_WRITE, SIZE, IBV_SEND_SIGNALED));
		while (!ibv_poll_cq(a.cq, 1, &wc))
			pthread_testcancel();
		CHECK(wc.status == IBV_WC_SUCCESS);
	}
}

static pthread_t started(void *(*run)(void *))
{
	pthread_t thread;
	rounds = 0;
	CHECK(!pthread_create(&thread, NULL, run, NULL));
	do
		usleep(20000);
	while (!rounds);
	return thread;
}

/* A thread can be cancelled wherever it polls or waits, and leaves the device in order. */
static void cancelled(void)
{
	void *(*threads[])(void *) = {await_completion, await_event, only_poll, poll_asynchronously, keep_writing};
	introduce();
	connect_both(IBV_MTU_1024);
	for (int i = 0; i < 5; i++) {
		void *result;
		exchange();
		pthread_t thread = started(threads[i]);
		CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
	}
	CHECK(!ibv_destroy_qp(a.qp) && !ibv_destroy_cq(a.cq));
}

static void *keep_resetting(void *unused)
{
	for (struct end spare = end_on(a.context);; rounds++)
		CHECK(!step(&spare, IBV_QPS_RESET, 0, 0, 0));
}

/* The calls of another thread succeed until the process is gone. */
static void busy_exit(void)
{
	introduce();
	connect_both(IBV_MTU_1024);
	started(keep_resetting);
	exchange();
	exit(0);
}

/* As many contexts as 512 ranks of an MPI have on one address. Each sends to the next. */
static void ranks(void)
{
	enum { PROCESSES = 32, EACH = 32, ALL = PROCESSES * EACH };
	struct {
		pthread_barrier_t all;
		struct card from[ALL], to[ALL];
	} *shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pthread_barrierattr_t attr;
	CHECK(!pthread_barrierattr_init(&attr) && !pthread_barrierattr_setpshared(&attr, PTHREAD_PROCESS_SHARED));
	CHECK(!pthread_barrier_init(&shared->all, &attr, PROCESSES));
	for (int first = 0; first < ALL; first += EACH) {
		struct end from[EACH], to[EACH];
		if (fork())
			continue;
		for (int i = 0; i < EACH; i++) {
			from[i] = open_end(), to[i] = end_on(from[i].context);
			shared->from[first + i] = from[i].own, shared->to[first + i] = to[i].own;
		}
		pthread_barrier_wait(&shared->all);
		for (int i = 0; i < EACH; i++) {
			from[i].peer = shared->to[(first + i + 1) % ALL];
			to[i].peer = shared->from[(first + i + ALL - 1) % ALL];
			bring_up(&from[i], IBV_MTU_1024), bring_up(&to[i], IBV_MTU_1024);
			CHECK(!post_receive(&to[i]));
		}
		pthread_barrier_wait(&shared->all);
		for (int i = 0; i < EACH; i++)
			CHECK(!post(&from[i], IBV_WR_SEND, 1 + (first + i + 1) % ALL, 0));
		for (int i = 0; i < EACH; i++)
			CHECK(expect(&to[i], IBV_WC_RECV).byte_len == 1 + first + i);
		pthread_barrier_wait(&shared->all);
		exit(0);
	}
	reap(PROCESSES);
}

static double seconds(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec * 1e-9;
}

/* With `timeout` 0 a peer may stand at a breakpoint for longer than any limit of the profile. */
static void breakpoint(void)
{
	struct card *cards = mmap(NULL, 2 * sizeof(*cards), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	a = open_end(), a.timeout = 0, cards[0] = a.own;
	pid_t peer = fork();
	if (!peer) {
		b = open_end(), b.peer = cards[0], cards[1] = b.own;
		bring_up(&b, IBV_MTU_1024);
		CHECK(!post_receive(&b) && !raise(SIGSTOP));
		expect(&b, IBV_WC_RECV);
		exit(0);
	}
	CHECK(waitpid(peer, NULL, WUNTRACED) == peer);
	a.peer = cards[1];
	bring_up(&a, IBV_MTU_1024);
	CHECK(!post(&a, IBV_WR_RDMA_READ, SIZE, IBV_SEND_SIGNALED) && !post(&a, IBV_WR_SEND, 1, IBV_SEND_SIGNALED));
	sleep(12);
	CHECK(!kill(peer, SIGCONT));
	expect(&a, IBV_WC_RDMA_READ), expect(&a, IBV_WC_SEND);
	reap(1);
}

/* To a sender, a peer in INIT, reset or destroyed is one that does not answer. */
static void absent(void)
{
	for (int how = 0; how < 3; how++) {
		if (fork())
			continue;
		introduce();
		a.timeout = 14;
		bring_up(&a, IBV_MTU_1024), bring_up(&b, IBV_MTU_1024);
		exchange();
		CHECK(how == 2 ? !ibv_destroy_qp(b.qp) : !step(&b, IBV_QPS_RESET, 0, 0, 0));
		CHECK(how != 0 || !step(&b, IBV_QPS_INIT, 0, 0, 0));
		double start = seconds();
		/* Programs use a write of nothing as a heartbeat. */
		CHECK(!post(&a, IBV_WR_RDMA_WRITE, 0, IBV_SEND_SIGNALED));
		CHECK(next(&a).status == IBV_WC_RETRY_EXC_ERR && seconds() - start > 0.4);
		exit(0);
	}
	reap(3);
}

int main(int argc, char **argv)
{
	const struct test tests[] = {
		{"forks", forks}, {"preforked", preforked}, {"interrupted", interrupted},
		{"cancelled", cancelled}, {"busy_exit", busy_exit}, {"ranks", ranks},
		{"breakpoint", breakpoint}, {"absent", absent}, {},
	};
	CHECK(argc == 2);
	return run_named(tests, argv[1]);
}
