/* /dev/infiniband and /sys/class/infiniband, through libc. */
#include "support.h"

#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#define DEVICE "/sys/class/infiniband/roi0"
#define PARENT "/sys/devices/virtual/roi/ff:00.0"

static void assert_holds(int fd, const char *expected)
{
	char text[128] = "";

	assert_in_range(read(fd, text, sizeof(text) - 1), 1, sizeof(text));
	assert_string_equal(text, expected);
	assert_ok(close(fd));
}

static void the_device_nodes_are_character_devices(void **state)
{
	const char *nodes[] = {"/dev/infiniband/uverbs0", "/dev/infiniband//rdma_cm"};
	struct statx extended;
	struct stat status;

	(void)state;
	for (size_t i = 0; i < 2; i++) {
		assert_ok(stat(nodes[i], &status));
		assert_true(S_ISCHR(status.st_mode));
		assert_ok(statx(AT_FDCWD, nodes[i], 0, STATX_TYPE, &extended));
		assert_true(S_ISCHR(extended.stx_mode));
		assert_ok(access(nodes[i], R_OK | W_OK));
		assert_fails(access(nodes[i], X_OK), EACCES);
	}
}

static void the_verbs_node_opens_and_takes_no_command(void **state)
{
	int fd = open("/dev/infiniband/uverbs0", O_RDWR);
	struct stat by_name, opened;

	(void)state;
	assert_ok(stat("/dev/infiniband/uverbs0", &by_name));
	assert_ok(fstat(fd, &opened));
	assert_true(S_ISCHR(opened.st_mode));
	assert_int_equal(opened.st_rdev, by_name.st_rdev);
	assert_fails(write(fd, &by_name, 8), EPERM);
	assert_ok(close(fd));
	assert_holds(open("/sys/class/infiniband_verbs/uverbs0/dev", O_RDONLY), "231:192\n");
}

static void files_agree_with_the_verbs(void **state)
{
	struct ibv_context **contexts = rdma_get_devices(NULL);
	char path[PATH_MAX], text[64];
	union ibv_gid gid;

	(void)state;
	assert_int_equal(ibv_query_gid(contexts[0], 1, 1, &gid), 0);
	snprintf(path, sizeof(path), "%s/ports/1/gids/1", contexts[0]->device->ibdev_path);
	FILE *stream = fopen(path, "re");
	assert_non_null(fgets(text, sizeof(text), stream));
	assert_ok(fclose(stream));
	text[strcspn(text, "\n")] = '\0';
	union ip address = ip(text, 0);
	assert_memory_equal(&address.v6.sin6_addr, &gid, sizeof(gid));
	rdma_free_devices(contexts);

	assert_holds(open(DEVICE "/node_type", O_RDONLY), is_iwarp() ? "4: RNIC\n" : "1: CA\n");
	assert_holds(open(DEVICE "/ports/1/state", O_RDONLY), "4: ACTIVE\n");
	assert_holds(open(DEVICE "/ports/1/../1/./pkeys/0", O_RDONLY), "0xffff\n");
}

static void mistakes_give_the_usual_errors(void **state)
{
	char long_path[1000] = DEVICE "/";
	struct stat status;

	(void)state;
	assert_fails(open(DEVICE "/node_type", O_WRONLY), EACCES);
	assert_fails(open(DEVICE "/node_type", O_RDONLY | O_DIRECTORY), ENOTDIR);
	assert_fails(open(DEVICE, O_RDWR), EISDIR);
	assert_fails(stat(DEVICE "/ports/2", &status), ENOENT);
	assert_fails(stat(DEVICE "/ports/1/gids/100000", &status), ENOENT);
	assert_fails(stat("/sys/class/infiniband/roi", &status), ENOENT);
	assert_fails(readlink(DEVICE "/ports", long_path, 1), EINVAL);
	assert_fails(open(DEVICE, O_RDONLY | O_NOFOLLOW), ELOOP);
	assert_fails(chdir(DEVICE "/node_type"), ENOTDIR);
	memset(long_path + strlen(long_path), 'x', 200);
	memset(long_path + strlen(long_path), '/', 200);
	memset(long_path + strlen(long_path), 'x', 200);
	assert_fails(access(long_path, F_OK), ENOENT);
}

static void directories_can_be_listed(void **state)
{
	DIR *stream = opendir("/sys/class/infiniband/");
	struct dirent **entries;

	(void)state;
	assert_non_null(stream);
	assert_string_equal(readdir(stream)->d_name, ".");
	assert_string_equal(readdir(stream)->d_name, "..");
	long position = telldir(stream);
	assert_string_equal(readdir(stream)->d_name, "roi0");
	assert_null(readdir(stream));
	seekdir(stream, position);
	assert_int_equal(readdir(stream)->d_type, DT_LNK);
	assert_ok(closedir(stream));

	assert_int_equal(scandir("/dev/infiniband", &entries, NULL, alphasort), 4);
	assert_string_equal(entries[2]->d_name, "rdma_cm");
	for (int i = 0; i < 4; i++)
		free(entries[i]);
	free(entries);
}

static void a_directory_descriptor_leads_in_and_out(void **state)
{
	int opened = open(DEVICE "/ports", O_RDONLY | O_DIRECTORY);
	int directory = dup(opened);
	struct stat status, root;

	(void)state;
	assert_ok(close(opened));
	assert_ok(fstat(directory, &status));
	assert_true(S_ISDIR(status.st_mode));
	assert_holds(openat(directory, "1/link_layer", O_RDONLY), "Ethernet\n");
	assert_fails(faccessat(directory, "2", F_OK, 0), ENOENT);
	assert_ok(fstatat(directory, "../../../../../../../..", &status, 0));
	assert_ok(stat("/", &root));
	assert_int_equal(status.st_ino, root.st_ino);

	DIR *stream = fdopendir(directory);
	assert_int_equal(dirfd(stream), directory);
	assert_ok(closedir(stream));
	assert_fails(close(directory), EBADF);
}

static void paths_resolve(void **state)
{
	char buffer[PATH_MAX];

	(void)state;
	assert_string_equal(realpath(DEVICE "/ports/..//device/", buffer), PARENT);
	assert_string_equal(realpath("/sys/class/infiniband_verbs/uverbs0/device/infiniband", buffer),
			    PARENT "/infiniband");
	assert_int_equal(readlink(DEVICE "/device", buffer, 9), 9);
	assert_memory_equal(buffer, "../../../", 9);
	char *allocated = realpath("/dev/infiniband/../null", NULL);
	assert_string_equal(allocated, "/dev/null");
	free(allocated);
}

static void the_working_directory_leads_in_and_out(void **state)
{
	int home = open(".", O_PATH), ports = open(DEVICE "/ports", O_RDONLY);
	char buffer[PATH_MAX];
	glob_t found;

	(void)state;
	assert_ok(fchdir(ports));
	assert_ok(chdir("1"));
	assert_string_equal(getcwd(buffer, sizeof(buffer)), PARENT "/infiniband/roi0/ports/1");
	assert_null(getcwd(buffer, 8));
	assert_holds(open("state", O_RDONLY), "4: ACTIVE\n");
	assert_ok(glob("../*/gid_attrs/*", 0, NULL, &found));
	assert_int_equal(found.gl_pathc, 2);
	globfree(&found);
	assert_fails(mkdir("new", 0700), ENOENT);

	assert_ok(chdir("../../device/../.."));
	assert_string_equal(getcwd(buffer, sizeof(buffer)), "/sys/devices/virtual");
	assert_fails(access("state", F_OK), ENOENT);
	assert_ok(fchdir(home));
	assert_ok(close(home));
	assert_ok(close(ports));
}

int test_files(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(the_device_nodes_are_character_devices),
		cmocka_unit_test(files_agree_with_the_verbs),
		cmocka_unit_test(mistakes_give_the_usual_errors),
		cmocka_unit_test(directories_can_be_listed),
		cmocka_unit_test(a_directory_descriptor_leads_in_and_out),
		cmocka_unit_test(paths_resolve),
		cmocka_unit_test(the_verbs_node_opens_and_takes_no_command),
		cmocka_unit_test(the_working_directory_leads_in_and_out),
	};

	return cmocka_run_group_tests_name("files", tests, NULL, NULL);
}
