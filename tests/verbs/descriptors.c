/* A program that closes, replaces or uses up descriptors that it was never told of. */
#include "fixture/fixture.h"

#include "../quiet.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { MOST = 256, FILES = 24 };

struct numbers {
	int count, at[MOST];
};

/* Those that are open, from 3 up. */
static struct numbers list_open(void)
{
	struct numbers open = {0};
	DIR *directory = opendir("/proc/self/fd");
	assert_non_null(directory);
	for (struct dirent *entry; (entry = readdir(directory));) {
		int number = (int)strtol(entry->d_name, NULL, 10);
		if (number > STDERR_FILENO && number != dirfd(directory) && open.count < MOST)
			open.at[open.count++] = number;
	}
	closedir(directory);
	return open;
}

static bool is_open(int fd)
{
	return fcntl(fd, F_GETFD) >= 0;
}

/* A new connection may have any free number for a moment, and close() waits that out. */
static bool was_open(int fd)
{
	return close(fd) == 0;
}

static bool is_pipe(int fd)
{
	struct stat status;
	return !fstat(fd, &status) && S_ISFIFO(status.st_mode);
}

static int make_file(void)
{
	int fd = memfd_create("the program's", 0);
	assert_true(fd >= 0);
	return fd;
}

static void check_untouched(int fd)
{
	struct stat status;
	check(!fstat(fd, &status) && S_ISREG(status.st_mode), "%d is no longer the program's file", fd);
	check(!status.st_size, "roi wrote into the program's file %d", fd);
}

static void process_succeeds(pid_t process)
{
	int status = -1;
	waitpid(process, &status, 0);
	check(status == 0, "the process ended with status %#x", status);
}

/* Runs `body` in a child, whose descriptors are all its own to spoil. */
static void apart(void (*body)(void))
{
	if (fork_child()) {
		disown_all();
		closefrom(STDERR_FILENO + 1);
		open_device();
		body();
		_exit(0);
	}
	child_succeeds();
}

static void connect_and_carry(void)
{
	pair(.channel = true);
	carries(a);
	carries(b);
}

static void (*close_all)(void);

static void survive_closing(void)
{
	int files[FILES], ends[2];
	connect_and_carry();
	assert_int_equal(pipe(ends), 0);
	close_all();
	check(!is_pipe(ends[0]) && !is_pipe(ends[1]), "the program's own are still open");
	check(!was_open(device->async_fd) && !was_open(a->channel->fd),
	      "those it was given are still open");
	for (int i = 0; i < FILES; i++)
		files[i] = make_file();

	assert_int_equal(ibv_req_notify_cq(b->receive_cq, 0), 0);
	carries(a);
	connect_and_carry();
	pid_t grandchild = fork_when_quiet();
	for (int i = 0; i < FILES; i++)
		check_untouched(files[i]);
	if (!grandchild)
		_exit(0);
	process_succeeds(grandchild);
	destroy_all();
	for (int i = 0; i < FILES; i++)
		check_untouched(files[i]);
}

static void by_closefrom(void)
{
	closefrom(3);
}

static void by_counting(void)
{
	for (long fd = 3, end = sysconf(_SC_OPEN_MAX); fd < end && fd < 1 << 16; fd++)
		close((int)fd);
}

static void by_listing(void)
{
	struct numbers open = list_open();
	/* roi may since have closed one that it needed only to connect. */
	for (int i = 0; i < open.count; i++)
		check(!syscall(SYS_close, open.at[i]) || (errno == EBADF && !is_open(open.at[i])),
		      "%d could not be closed", open.at[i]);
}

static void by_syscall(void)
{
	assert_int_equal(syscall(SYS_close_range, 3, ~0U, 0), 0);
}

static void by_unsharing(void)
{
	assert_int_equal(close_range(3, ~0U, CLOSE_RANGE_CLOEXEC), 0);
	assert_int_equal(close_range(3, ~0U, CLOSE_RANGE_UNSHARE), 0);
}

static void as_on_an_old_kernel(void)
{
	struct sock_filter refusal[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_close_range, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog program = {COUNT(refusal), refusal};
	assert_int_equal(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
	assert_int_equal(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
	closefrom(3);
}

#define CLOSING(way)                    \
	TEST(closing_##way)             \
	{                               \
		close_all = way;        \
		apart(survive_closing); \
	}
CLOSING(by_closefrom)
CLOSING(by_counting)
CLOSING(by_listing)
CLOSING(by_syscall)
CLOSING(by_unsharing)
CLOSING(as_on_an_old_kernel)

static atomic_bool replaced;

/* Each round leaves the numbers of the one before free again, for roi to come back to. */
static void *replace_all(void *file)
{
	int fd = *(int *)file;
	for (int round = 0; round < 12; round++) {
		struct numbers open = list_open();
		for (int i = 0; i < open.count; i++) {
			int to = open.at[i];
			if (to == fd)
				continue;
			assert_int_equal(round % 2 ? dup2(fd, to) : dup3(fd, to, O_CLOEXEC), to);
			check_untouched(to);
		}
		usleep(2000);
		for (int i = 0; i < open.count; i++) {
			check_untouched(open.at[i]);
			if (open.at[i] != fd)
				close(open.at[i]);
		}
	}
	replaced = true;
	return NULL;
}

static void survive_replacing(void)
{
	int file = make_file();
	pthread_t thread;
	connect_and_carry();
	assert_int_equal(pthread_create(&thread, NULL, replace_all, &file), 0);
	do {
		post(a, IBV_WR_RDMA_WRITE, .length = 64);
		done(a, 0);
	} while (!replaced);
	pthread_join(thread, NULL);
	landed(b, 0, a, 0, 64);
	carries(b);
	connect_and_carry();
	destroy_all();
	check_untouched(file);
}

TEST(replacing_while_traffic_runs)
{
	apart(survive_replacing);
}

static void replace_and_stand_by(void)
{
	int file = make_file();
	meet();
	struct numbers open = list_open();
	for (int i = 0; i < open.count; i++) {
		/* The line to the parent is the one socket that blocks. */
		struct stat status;
		bool is_line = !fstat(open.at[i], &status) && S_ISSOCK(status.st_mode) &&
			       !(fcntl(open.at[i], F_GETFL) & O_NONBLOCK);
		if (!is_line && open.at[i] != file)
			assert_int_equal(dup2(file, open.at[i]), open.at[i]);
	}
	meet();
	meet();
	check_untouched(file);
}

TEST(target_that_makes_no_call_is_served_after_replacing)
{
	pair_across(replace_and_stand_by, .size = LONG);
	post(a, IBV_WR_RDMA_WRITE);
	done(a, 0);
	meet();
	meet();
	post(a, IBV_WR_RDMA_READ, .length = LONG);
	done(a, 0);
	landed(a, 0, b, 0, LONG);
	meet();
	child_succeeds();
}

static void lose_async_fd(void)
{
	connect_and_carry();
	int file = make_file(), number = device->async_fd;
	assert_int_equal(dup2(file, number), number);
	post(a, IBV_WR_RDMA_WRITE, .length = 8, .rkey = b->rkey ^ 0x100);
	failed(a, 0, IBV_WC_REM_ACCESS_ERR);
	struct ibv_async_event event;
	assert_int_equal(ibv_get_async_event(device, &event), 0);
	ibv_ack_async_event(&event);
	destroy_all();
	check_untouched(number);
}

TEST(event_does_not_go_to_what_replaced_async_fd)
{
	apart(lose_async_fd);
}

TEST(child_of_vfork_closes_its_own)
{
	connect_and_carry();
	struct numbers open = list_open();
	pid_t process = vfork(); /* NOLINT(clang-analyzer-security.insecureAPI.vfork) */
	if (!process) {
		/* NOLINTBEGIN(clang-analyzer-unix.Vfork) */
		for (int i = 0; i < open.count; i++)
			dup2(STDERR_FILENO, open.at[i]);
		closefrom(3);
		for (int i = 0; i < open.count; i++)
			if (is_open(open.at[i]))
				_exit(1);
		/* NOLINTEND(clang-analyzer-unix.Vfork) */
		_exit(0);
	}
	process_succeeds(process);
	carries(a);
}

static void do_without_standard_streams(void)
{
	int error_stream = dup(STDERR_FILENO);
	for (int fd = 0; fd <= STDERR_FILENO; fd++)
		close(fd);
	connect_and_carry();
	bool taken = was_open(0) || was_open(1) || was_open(2);
	dup2(error_stream, STDERR_FILENO);
	check(!taken, "roi took the number of a standard stream");
}

TEST(standard_streams_stay_closed)
{
	apart(do_without_standard_streams);
}

static void redirect_amid_traffic(void)
{
	enum { ROUNDS = 500, REDIRECTIONS = 200 };
	int file = make_file();
	connect_and_carry();
	for (int round = 0; round < ROUNDS; round++) {
		post(a, IBV_WR_RDMA_WRITE, .length = 64);
		for (int i = 0; i < REDIRECTIONS; i++) {
			close(STDIN_FILENO);
			check(dup(file) == STDIN_FILENO, "roi had the lowest free number");
		}
		done(a, 0);
	}
}

TEST(traffic_leaves_the_lowest_number_to_the_program)
{
	apart(redirect_amid_traffic);
}

static void use_up_descriptors(void)
{
	enum { LIMIT = 96 };
	bool ran_out = false;
	assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}), 0);
	/* Each domain holds on to its file. */
	for (int i = 0; i < LIMIT; i++) {
		struct ibv_xrcd_init_attr attr = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
						  make_file(), O_CREAT};
		int before = open_descriptors();
		assert_non_null(ibv_open_xrcd(device, &attr));
		ran_out |= open_descriptors() == before;
		close(attr.fd);
	}
	assert_true(ran_out);
	for (int i = 0; i < LIMIT / 4; i++)
		make_file();
}

TEST(running_out_leaves_the_program_some)
{
	apart(use_up_descriptors);
}

/* A library that starts before roi, and keeps fork() out of its work. */
static pthread_mutex_t library_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool library_is_working, fork_has_begun;

static void hold_library(void)
{
	fork_has_begun = true;
	pthread_mutex_lock(&library_lock);
}

static void release_library(void)
{
	pthread_mutex_unlock(&library_lock);
}

static void start_library(void)
{
	pthread_atfork(hold_library, release_library, release_library);
}

__attribute__((used, section(".preinit_array"))) static void (*const early)(void) = start_library;

static void *work_in_library(void *unused)
{
	pthread_mutex_lock(&library_lock);
	library_is_working = true;
	while (!fork_has_begun)
		sched_yield();
	assert_int_equal(dup2(STDERR_FILENO, MOST), MOST);
	assert_int_equal(close_range(MOST, MOST, 0), 0);
	assert_int_equal(ibv_destroy_comp_channel(ibv_create_comp_channel(device)), 0);
	pthread_mutex_unlock(&library_lock);
	return unused;
}

static void fork_beside_library(void)
{
	pthread_t thread;
	alarm(PATIENCE_MS / 1000);
	fork_has_begun = false;
	assert_int_equal(pthread_create(&thread, NULL, work_in_library, NULL), 0);
	while (!library_is_working)
		sched_yield();
	pid_t process = fork();
	if (!process)
		_exit(0);
	process_succeeds(process);
	pthread_join(thread, NULL);
}

TEST(fork_may_wait_for_a_thread_that_changes_descriptors)
{
	apart(fork_beside_library);
}

static void *unshare_nothing(void *unused)
{
	assert_int_equal(close_range(MOST, MOST + 9, CLOSE_RANGE_UNSHARE), 0);
	connect_and_carry();
	return unused;
}

static void *unshare_a_file(void *file)
{
	int fd = *(int *)file, files[FILES];
	assert_int_equal(close_range(fd, fd, CLOSE_RANGE_UNSHARE), 0);
	assert_false(is_open(fd));
	for (int i = 0; i < FILES; i++)
		files[i] = make_file();
	carries(a);
	check(!ibv_create_comp_channel(device), "roi made a descriptor that its threads lack");
	struct numbers open = list_open();
	for (int i = 0; i < open.count; i++)
		dup2(files[0], open.at[i]);
	for (int i = 0; i < FILES; i++)
		check_untouched(files[i]);
	return NULL;
}

static void in_a_thread(void *(*body)(void *), void *argument)
{
	pthread_t thread;
	assert_int_equal(pthread_create(&thread, NULL, body, argument), 0);
	pthread_join(thread, NULL);
}

static void unshare_among_threads(void)
{
	int file = make_file();
	in_a_thread(unshare_nothing, NULL);
	carries(a);
	in_a_thread(unshare_a_file, &file);
	check_untouched(file);
	carries(b);
	connect_and_carry();
}

TEST(thread_that_unshares_misleads_nobody)
{
	apart(unshare_among_threads);
}

MAIN(CASE(closing_by_closefrom), CASE(closing_by_counting), CASE(closing_by_listing),
     CASE(closing_by_syscall), CASE(closing_by_unsharing), CASE(closing_as_on_an_old_kernel),
     CASE(replacing_while_traffic_runs), CASE(target_that_makes_no_call_is_served_after_replacing),
     CASE(event_does_not_go_to_what_replaced_async_fd), CASE(child_of_vfork_closes_its_own),
     CASE(fork_may_wait_for_a_thread_that_changes_descriptors),
     CASE(thread_that_unshares_misleads_nobody), CASE(standard_streams_stay_closed),
     CASE(traffic_leaves_the_lowest_number_to_the_program), CASE(running_out_leaves_the_program_some))
