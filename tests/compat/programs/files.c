/* What a program sees of the device outside verbs: files TEST */
#define _GNU_SOURCE
#include <dirent.h>
#include <glob.h>
#include <limits.h>
#include <sys/stat.h>

#include "support.h"

#define DEVICE "/sys/class/infiniband/metaroce0"

static int says(const char *path, const char *expected)
{
	char line[128];
	FILE *file = fopen(path, "r");
	return file && fgets(line, sizeof(line), file) && !fclose(file) && !strcmp(line, expected);
}

/* With the planes 127.0.0.1 and 127.0.0.2, and by each of the ways in which programs look. */
static void tree(void)
{
	struct ibv_device *device = ibv_get_device_list(NULL)[0];
	struct dirent **entries;
	struct stat status;
	char text[PATH_MAX], *card;
	glob_t found;
	CHECK(!strcmp(device->ibdev_path, DEVICE) && !access(device->dev_path, R_OK));
	CHECK(says(DEVICE "/ports/1/gids/1", "0000:0000:0000:0000:0000:ffff:7f00:0002\n"));
	CHECK(says(DEVICE "/ports/1/gid_attrs/ndevs/0", "lo\n") && says(DEVICE "/device/numa_node", "-1\n"));
	int port = open(DEVICE "/ports/1", O_DIRECTORY), type = openat(port, "gid_attrs/types/1", O_RDONLY);
	CHECK(read(type, text, sizeof(text)) == 8 && !memcmp(text, "RoCE v2\n", 8));
	CHECK(open(DEVICE "/ports/1/gids/2", O_RDONLY) == -1 && errno == ENOENT);
	CHECK(scandir("/sys/class/infiniband", &entries, NULL, alphasort) == 3);
	CHECK(!strcmp(entries[2]->d_name, "metaroce0") && opendir(DEVICE "/device/net"));
	CHECK(!glob("/sys/class/infiniband/*/ports/*/rate", 0, NULL, &found) && found.gl_pathc == 1);
	CHECK(says(found.gl_pathv[0], "100 Gb/sec (4X EDR)\n"));
	CHECK(!lstat(DEVICE, &status) && S_ISLNK(status.st_mode) && readlink(DEVICE "/device", text, 99) > 0);
	CHECK((card = realpath(DEVICE "/device", NULL)) && realpath(DEVICE "/../..", text) && !strcmp(card, text));
	CHECK(says(strcat(text, "/numa_node"), "-1\n"));
	CHECK(!stat("/dev/infiniband/metaroce0", &status) && S_ISCHR(status.st_mode));
}

/* With port 4791 chosen and not shared, the device listens there or does not start. */
static void own_port(void)
{
	struct end end = open_end();
	CHECK(!system("ss -Hlun 'sport = :4791' | grep -q ."));
	CHECK(!ibv_alloc_pd(ibv_open_device(end.context->device)));
	/* Another make's number may have any bits set, and still leads to that port. */
	end.peer = end.own, end.peer.qp_num = 0xff0000;
	uint64_t before, after;
	CHECK(!metaroce_counter(end.context, "dropped_unknown_qp", &before));
	bring_up(&end, IBV_MTU_1024);
	CHECK(!post(&end, IBV_WR_SEND, 1, 0));
	do
		CHECK(!usleep(1000) && !metaroce_counter(end.context, "dropped_unknown_qp", &after));
	while (after == before);
}

int main(int argc, char **argv)
{
	const struct test tests[] = {{"tree", tree}, {"own_port", own_port}, {}};
	CHECK(argc == 2);
	return run_named(tests, argv[1]);
}
