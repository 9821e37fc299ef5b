/* Moves host memory through NCCL's own InfiniBand transport, which needs no GPU:
 * nccl_transport LIBRARY OFFSET, where OFFSET is that of its table `ncclNetIb`, in hexadecimal. */
#define _GNU_SOURCE
#include <link.h>
#include <stdarg.h>

#include "support.h"

enum { HOST_MEMORY = 1, WARNING = 2, MOST = 4 << 20 };

/* The start of version 12 of NCCL's interface to a network. */
static struct {
	const char *name;
	int (*init)(void **context, uint64_t id, int *traffic_class, void *log, void *profile);
	int (*devices)(int *count);
	void *properties;
	int (*listen)(void *context, int device, void *address, void **listener);
	int (*connect)(void *context, int device, void *address, void **sender, void **offload);
	int (*accept)(void *listener, void **receiver, void **offload);
	int (*register_memory)(void *end, void *bytes, size_t size, int kind, void **region);
	void *register_dmabuf, *deregister;
	int (*send)(void *sender, void *bytes, size_t size, int tag, void *region, void *profile, void **request);
	int (*receive)(void *receiver, int count, void **bytes, size_t *sizes, int *tags, void **regions,
		       void **profiles, void **request);
	void *flush;
	int (*test)(void *request, int *done, int *sizes);
} *net;

static void warn(int level, unsigned long area, const char *file, int line, const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	if (level == WARNING)
		vfprintf(stderr, format, arguments), fputc('\n', stderr);
	va_end(arguments);
}

int main(int argc, char **argv)
{
	struct link_map *library;
	void *context, *listener, *sender = NULL, *receiver = NULL, *offload = NULL, *source, *target;
	uint8_t *ours = malloc(MOST), *theirs = malloc(MOST), address[128];
	int count;
	CHECK(argc == 3 && (library = dlopen(argv[1], RTLD_NOW)));
	net = (void *)(library->l_addr + strtoul(argv[2], NULL, 16));
	CHECK(!strcmp(net->name, "IB") && !net->init(&context, 1, &(int){-1}, warn, NULL));
	CHECK(!net->devices(&count) && count == 1 && !net->listen(context, 0, address, &listener));
	while (!sender || !receiver) {
		CHECK(sender || !net->connect(context, 0, address, &sender, &offload));
		CHECK(receiver || !net->accept(listener, &receiver, &offload));
	}
	CHECK(!net->register_memory(sender, ours, MOST, HOST_MEMORY, &source));
	CHECK(!net->register_memory(receiver, theirs, MOST, HOST_MEMORY, &target));
	for (size_t size = 1; size <= MOST; size = 2 * size + size % 3) {
		void *sending = NULL, *receiving = NULL;
		int sent = 0, received = 0, length = 0;
		for (size_t i = 0; i < size; i++)
			ours[i] = 1 + (size + i) % 251, theirs[i] = 0;
		while (!receiving)
			CHECK(!net->receive(receiver, 1, (void **)&theirs, &(size_t){size}, &(int){7}, &target,
					    &(void *){NULL}, &receiving));
		while (!sending)
			CHECK(!net->send(sender, ours, size, 7, source, NULL, &sending));
		while (!sent || !received) {
			CHECK(sent || !net->test(sending, &sent, NULL));
			CHECK(received || !net->test(receiving, &received, &length));
		}
		CHECK(length == size && !memcmp(ours, theirs, size));
	}
	return 0;
}
