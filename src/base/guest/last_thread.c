#include "base/guest/last_thread.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/loop.h"

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define INTERVAL (50 * MILLISECOND)
#define LONGEST_INTERVAL (800 * MILLISECOND)

enum { NAME_SIZE = 32, TEXT_SIZE = 512, STATE_TO_THREADS = 17, CENSUS_ATTEMPTS = 4 };

/* Each holds the process that it is true of, so that a child of fork() starts afresh. */
static _Atomic pid_t without_first, with_ours, watched;

/* Not through libc, where it may be hooked or cancelled. */
static int open_to_read(const char *path)
{
	return FD_SHARE((int)syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC));
}

static void read_text(const char *path, char *text, size_t size)
{
	int fd = open_to_read(path);
	long length = FD_USE(fd, syscall(SYS_read, number, text, size - 1));

	text[MAX(length, 0)] = '\0';
	fd_close(fd);
}

/* A program's threads have its name unless it gives them others, and that may start like ours.
 * usrsctp names the one that it starts for us. */
static bool is_ours(const char *thread, const char *programs_name)
{
	char path[2 * NAME_SIZE], name[NAME_SIZE];

	stpcpy(stpcpy(stpcpy(path, "/proc/self/task/"), thread), "/comm");
	read_text(path, name, sizeof name);
	return (!strncmp(name, "roi-", strlen("roi-")) || !strcmp(name, "SCTP iterator\n")) &&
	       strcmp(name, programs_name) != 0;
}

struct census {
	long count, sum_of_ids;
};

static struct census count_ours(void)
{
	_Alignas(struct dirent64) char entries[TEXT_SIZE];
	char programs_name[NAME_SIZE];
	struct census ours = {0};
	int threads = open_to_read("/proc/self/task");
	long length;

	read_text("/proc/self/comm", programs_name, sizeof programs_name);
	while ((length = FD_USE(threads, getdents64(number, entries, sizeof entries))) > 0) {
		const struct dirent64 *entry;

		for (long at = 0; at < length; at += entry->d_reclen) {
			entry = (const void *)(entries + at);

			long thread = strtol(entry->d_name, NULL, 10);

			if (thread && is_ours(entry->d_name, programs_name)) {
				ours.count++;
				ours.sum_of_ids += thread;
			}
		}
	}
	fd_close(threads);
	return ours;
}

struct total {
	long living; /* 0 if it cannot be read */
	bool without_main;
};

/* The main thread stays in the kernel's total, as a zombie. */
static struct total count_all(void)
{
	char text[TEXT_SIZE];

	read_text("/proc/self/stat", text, sizeof text);

	const char *field = strrchr(text, ')');
	bool zombie = field && !strncmp(field, ") Z", 3);

	for (int i = 0; field && i <= STATE_TO_THREADS; i++)
		field = strchr(field + 1, ' ');
	return (struct total){field ? strtol(field, NULL, 10) - zombie : 0, zombie};
}

/* A listing can miss a thread while others come and go, but the kernel's total cannot. */
long program_threads(void)
{
	for (int attempt = 0; attempt < CENSUS_ATTEMPTS; attempt++) {
		struct census before = count_ours();
		long living = count_all().living;

		if (living && count_ours().sum_of_ids == before.sum_of_ids)
			return living - before.count;
	}
	return -1;
}

static void *watch(void *unused)
{
	(void)unused;
	for (long interval = INTERVAL; !count_all().without_main;
	     interval = MIN(2 * interval, (long)LONGEST_INTERVAL))
		nanosleep(&(struct timespec){.tv_nsec = interval}, NULL);
	while (program_threads())
		nanosleep(&(struct timespec){.tv_nsec = INTERVAL}, NULL);
	exit(EXIT_SUCCESS);
}

static void note(void *fact)
{
	pid_t self = getpid();

	*(_Atomic pid_t *)fact = self;
	if (without_first == self && with_ours == self && atomic_exchange(&watched, self) != self &&
	    thread_start("roi-exit", watch, NULL))
		log_warn("cannot start a thread, so the process will outlive the program's last");
}

void last_thread_follow(void)
{
	note((void *)&with_ours);
}

static pthread_key_t first_thread;

static void mark_first_thread(void)
{
	pthread_setspecific(first_thread, (void *)&without_first);
}

/* There is nothing to watch for while the thread that loaded the library lives. That is the main one,
 * unless the library came by dlopen(). */
__attribute__((constructor)) static void follow_first_thread(void)
{
	if (pthread_key_create(&first_thread, note))
		return;
	mark_first_thread();
	pthread_atfork(NULL, NULL, mark_first_thread);
}
