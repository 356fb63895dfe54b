#include "base/fd.h"

#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* A few descriptors stay wherever the kernel puts them, so most programs keep their limit as it is. */
enum { LOW_DESCRIPTORS = 64, PROGRAM_DESCRIPTORS = 1024 };

unsigned fork_generation;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static bool *owned;
static size_t owned_size, owned_count;
static int high_floor; /* 0 until the limit has been raised */

static void before_fork(void)
{
	pthread_mutex_lock(&mutex);
}

static void after_fork_in_parent(void)
{
	pthread_mutex_unlock(&mutex);
}

/* If the child kept the sockets, peers would not see the parent close them or die. */
static void after_fork_in_child(void)
{
	for (size_t fd = 0; fd < owned_size; fd++) {
		if (owned[fd])
			close((int)fd);
		owned[fd] = false;
	}
	owned_count = 0;
	fork_generation++;
	pthread_mutex_unlock(&mutex);
}

static void follow_forks(void)
{
	pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

void fd_follow_forks(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, follow_forks);
}

void fd_own_begin(void)
{
	fd_follow_forks();
	pthread_mutex_lock(&mutex);
}

/* Leaves the program the descriptors that select() can take, or half of all if there are too few. */
static void raise_limit(void)
{
	struct rlimit limit = {0};

	getrlimit(RLIMIT_NOFILE, &limit);
	high_floor = (int)MIN(MIN(limit.rlim_cur, limit.rlim_max / 2), PROGRAM_DESCRIPTORS);
	limit.rlim_cur = limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &limit);
}

static int move_high(int fd)
{
	if (!high_floor)
		raise_limit();
	if (fd >= high_floor)
		return fd;

	int high = fcntl(fd, F_DUPFD_CLOEXEC, high_floor);

	/* The program may have lowered the limit again. */
	if (high < 0) {
		raise_limit();
		high = fcntl(fd, F_DUPFD_CLOEXEC, high_floor);
	}
	if (high < 0)
		return fd;
	close(fd);
	return high;
}

/* In a program that closed its standard streams, what is printed would go down a connection. */
static int move_off_standard_streams(int fd)
{
	int moved = fd <= STDERR_FILENO ? fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1) : -1;

	if (moved < 0)
		return fd;
	close(fd);
	return moved;
}

static int record(int fd)
{
	if ((size_t)fd >= owned_size) {
		size_t size = round_up_power_of_two((uint32_t)fd + 1);
		bool *table = realloc(owned, size);

		if (!table) {
			close(fd);
			errno = ENOMEM;
			return -1;
		}
		memset(table + owned_size, 0, size - owned_size);
		owned = table;
		owned_size = size;
	}
	owned[fd] = true;
	owned_count++;
	return fd;
}

int fd_own_end(int fd)
{
	if (fd >= 0)
		fd = record(owned_count < LOW_DESCRIPTORS ? move_off_standard_streams(fd)
							  : move_high(fd));
	pthread_mutex_unlock(&mutex);
	return fd;
}

void fd_close(int fd)
{
	int saved = errno, cancel_state;

	if (fd < 0)
		return;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	pthread_mutex_lock(&mutex);
	if ((size_t)fd < owned_size && owned[fd]) {
		owned[fd] = false;
		owned_count--;
	}
	close(fd);
	pthread_mutex_unlock(&mutex);
	pthread_setcancelstate(cancel_state, NULL);
	errno = saved;
}
