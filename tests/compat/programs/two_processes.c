/* What has gone wrong in other software RDMA stacks: two_processes TEST PORT [SERVER] */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <time.h>

#include "support.h"

static struct sockaddr_in server = {.sin_family = AF_INET};
static int is_client, listener, side;

/* Opens the side channel. */
static void meet(void)
{
	side = is_client ? socket(AF_INET, SOCK_STREAM, 0) : accept(listener, NULL, NULL);
	CHECK(side >= 0 && !(is_client && connect(side, (void *)&server, sizeof(server))));
	CHECK(!setsockopt(side, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
}

static void swap(const void *ours, void *theirs, size_t size)
{
	CHECK(write(side, ours, size) == size && recv(side, theirs, size, MSG_WAITALL) == size);
}

static void barrier(void)
{
	swap("", &(char){0}, 1);
}

static struct end connected(void)
{
	struct end end = open_end();
	swap(&end.own, &end.peer, sizeof(struct card));
	bring_up(&end, IBV_MTU_1024);
	return end;
}

static uint8_t pattern(uint32_t seed, uint32_t index)
{
	return 1 + (seed + index) % 251;
}

/* Makes the bytes the pattern up to `length`, and zero after. */
static void fill(struct end *end, uint32_t seed, uint32_t length)
{
	for (uint32_t i = 0; i < SIZE; i++)
		end->bytes[i] = i < length ? pattern(seed, i) : 0;
}

static void verify(struct end *end, uint32_t seed, uint32_t length)
{
	for (uint32_t i = 0; i < SIZE; i++)
		CHECK(end->bytes[i] == (i < length ? pattern(seed, i) : 0));
}

/* Every operation, at the sizes around a packet's edge. */
static void sizes(void)
{
	const struct {
		enum ibv_wr_opcode opcode;
		enum ibv_wc_opcode sent, received; /* The second is zero if it takes no receive. */
	} operations[] = {
		{IBV_WR_SEND, IBV_WC_SEND, IBV_WC_RECV},
		{IBV_WR_SEND_WITH_IMM, IBV_WC_SEND, IBV_WC_RECV},
		{IBV_WR_RDMA_WRITE, IBV_WC_RDMA_WRITE},
		{IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WC_RDMA_WRITE, IBV_WC_RECV_RDMA_WITH_IMM},
		{IBV_WR_RDMA_READ, IBV_WC_RDMA_READ},
		{METAROCE_WR_READ_WITH_IMM, IBV_WC_RDMA_READ, METAROCE_WC_RECV_READ_WITH_IMM},
	};
	const uint32_t lengths[] = {0, 1, MTU - 1, MTU, MTU + 1, 2 * MTU, SIZE - MTU, SIZE};
	meet();
	struct end end = connected();
	for (int round = 0; round < 6 * 8; round++) {
		__auto_type operation = operations[round / 8];
		uint32_t length = lengths[round % 8];
		int is_source = is_client != (operation.sent == IBV_WC_RDMA_READ);
		fill(&end, round, is_source ? length : 0);
		barrier();
		if (is_client) {
			CHECK(!post(&end, operation.opcode, length, IBV_SEND_SIGNALED));
			CHECK(expect(&end, operation.sent).wr_id == length);
		} else if (operation.received) {
			CHECK(!post_receive(&end));
			struct ibv_wc wc = expect(&end, operation.received);
			CHECK(wc.byte_len == length);
			CHECK(operation.opcode == IBV_WR_SEND ? !wc.wc_flags : wc.imm_data == length);
		}
		barrier();
		verify(&end, round, length);
	}
	CHECK(is_empty(&end));
}

/* Eight processes on each address, all alive at once, get their own numbers and payloads. */
static void crowd(void)
{
	volatile uint32_t *numbers = mmap(NULL, 32, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	for (int i = 0; i < 8; i++) {
		if (fork())
			continue;
		meet();
		struct end end = connected();
		numbers[i] = end.own.qp_num;
		for (int other = 0; other < 8; other++) {
			while (!numbers[other])
				usleep(1000);
			CHECK(other == i || numbers[other] != numbers[i]);
		}
		fill(&end, end.own.psn, is_client ? SIZE : 0);
		CHECK(!(is_client ? post(&end, IBV_WR_SEND, SIZE, IBV_SEND_SIGNALED) : post_receive(&end)));
		expect(&end, is_client ? IBV_WC_SEND : IBV_WC_RECV);
		verify(&end, is_client ? end.own.psn : end.peer.psn, SIZE);
		exit(0);
	}
	reap(8);
}

/* A receiver posts nothing for five seconds. The sender idles, and can give up mid-wait. */
static void late(void)
{
	meet();
	struct end end = connected(), abandoned = connected();
	if (is_client) {
		clock_t before = clock();
		CHECK(!post(&end, IBV_WR_SEND, SIZE, IBV_SEND_SIGNALED));
		CHECK(!post(&abandoned, IBV_WR_SEND, SIZE, IBV_SEND_SIGNALED));
		sleep(1);
		CHECK(!ibv_destroy_qp(abandoned.qp));
		expect(&end, IBV_WC_SEND);
		CHECK(clock() - before < 2 * CLOCKS_PER_SEC);
	} else {
		sleep(5);
		CHECK(!post_receive(&end) && !post_receive(&end));
		CHECK(expect(&end, IBV_WC_RECV).byte_len == SIZE);
	}
	barrier();
	CHECK(is_empty(&end));
}

/* The receiver exits on its completion, with everything open. The sender sees no error. */
static void leave_by(void (*exit)(int))
{
	meet();
	for (int round = 0; round < 10; round++, reap(1)) {
		if (fork())
			continue;
		struct end end = connected();
		CHECK(!(is_client ? post(&end, IBV_WR_SEND, 1, IBV_SEND_SIGNALED) : post_receive(&end)));
		expect(&end, is_client ? IBV_WC_SEND : IBV_WC_RECV);
		exit(0);
	}
}

static void leave(void)
{
	leave_by(exit);
}

static void vanish(void)
{
	leave_by(_exit);
}

/* Of several writes to one place, an RC queue pair keeps the last. */
static void overlap(void)
{
	enum { LENGTH = 4 * MTU };
	meet();
	struct end end = open_end();
	uint8_t *first = end.bytes;
	retype(&end, IBV_QPT_RC);
	swap(&end.own, &end.peer, sizeof(struct card));
	bring_up(&end, IBV_MTU_1024);
	for (int round = 0; round < 200; round++) {
		barrier();
		for (int i = 1; is_client && i <= DEPTH; i++) {
			end.bytes = memset(first + i * LENGTH, round + i, LENGTH);
			CHECK(!post(&end, IBV_WR_RDMA_WRITE, LENGTH, i == DEPTH ? IBV_SEND_SIGNALED : 0));
		}
		if (is_client)
			expect(&end, IBV_WC_RDMA_WRITE);
		barrier();
		for (int i = 0; !is_client && i < LENGTH; i++)
			CHECK(first[i] == (uint8_t)(round + DEPTH));
	}
}

/* On one queue, a request's completion comes before that of the reply's receive. */
static void order(void)
{
	meet();
	struct end end = connected();
	CHECK(!post_receive(&end));
	barrier();
	for (int round = 0; round < 300; round++) {
		if (!is_client)
			expect(&end, IBV_WC_RECV);
		CHECK(!post_receive(&end) && !post(&end, IBV_WR_SEND, 8, IBV_SEND_SIGNALED));
		expect(&end, IBV_WC_SEND);
		if (is_client)
			expect(&end, IBV_WC_RECV);
	}
}

int main(int argc, char **argv)
{
	const struct test tests[] = {
		{"sizes", sizes}, {"crowd", crowd}, {"late", late}, {"leave", leave}, {"order", order},
		{"vanish", vanish}, {"overlap", overlap}, {},
	};
	CHECK(argc == 4 || argc == 3);
	is_client = argc == 4;
	server.sin_port = htons(atoi(argv[2]));
	CHECK(inet_pton(AF_INET, is_client ? argv[3] : getenv("SERVER"), &server.sin_addr) == 1);
	if (!is_client) {
		listener = socket(AF_INET, SOCK_STREAM, 0);
		CHECK(!bind(listener, (void *)&server, sizeof(server)) && !listen(listener, 8));
	}
	return run_named(tests, argv[1]);
}
