/* The calls here take numbers and not names, so they go by syscall(). */
#include "base/fd.h"

#include "base/clock.h"
#include "base/fd_table.h"
#include "base/lock.h"
#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A few descriptors stay wherever the kernel puts them, so most programs keep their limit as it is. */
enum { LOW_DESCRIPTORS = 64, PROGRAM_DESCRIPTORS = 1024 };

#define FORK_PATIENCE SECOND

unsigned fork_generation;

static struct fd_table own_table;
struct fd_table *fd_table = &own_table;

static void take_lock(void)
{
	pthread_t nobody = 0;

	for (unsigned rounds = 0;
	     !atomic_compare_exchange_strong(&fd_table->holder, &nobody, pthread_self()); nobody = 0)
		back_off(&rounds);
}

void fd_lock(void)
{
	uint64_t all = UINT64_MAX, before;
	int saved = errno;

	syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all, &before, sizeof all);
	take_lock();
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &fd_table->cancel_state);
	fd_table->signal_mask = before;
	fd_table->changes++;
	errno = saved;
}

void fd_unlock(void)
{
	uint64_t mask = fd_table->signal_mask;
	int cancel_state = fd_table->cancel_state;

	fd_table->changes++;
	fd_table->holder = 0;
	syscall(SYS_rt_sigprocmask, SIG_SETMASK, &mask, NULL, sizeof mask);
	pthread_setcancelstate(cancel_state, NULL);
}

/* fork() copies descriptors and memory at different moments, so ours should not come or go meanwhile.
 * But another library's handler may be holding it up, for a lock that the caller has. */
static void lock_between_forks(void)
{
	int saved = errno;

	for (unsigned rounds = 0;; back_off(&rounds)) {
		fd_lock();
		if (!fd_table->forker || fd_table->forker == pthread_self() ||
		    clock_now() > fd_table->fork_deadline)
			break;
		fd_unlock();
	}
	errno = saved;
}

bool fd_has_parted(void)
{
	int marker = fd_table->marker, saved = errno, number;
	struct stat status;
	bool is_there;

	if (!marker)
		return false;
	do {
		number = fd_number(marker);
		is_there = !fstat(number, &status) && status.st_ino == fd_table->marker_status.st_ino &&
			   status.st_dev == fd_table->marker_status.st_dev;
	} while (number != fd_number(marker));
	errno = saved;
	return !is_there;
}

static struct fd_slot *make_slot(int number)
{
	if (number >= FD_PAGES * FD_PAGE_SLOTS) {
		errno = EMFILE;
		return NULL;
	}
	if (!fd_slot(number)) {
		void *page = mmap(NULL, FD_PAGE_SLOTS * sizeof(struct fd_slot), PROT_READ | PROT_WRITE,
				  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		if (page == MAP_FAILED)
			return NULL;
		fd_table->pages[number / FD_PAGE_SLOTS] = page;
	}
	fd_table->end = MAX(fd_table->end, number + 1);
	return fd_slot(number);
}

/* The numbers below `floor` are the program's: those that select() can take, or half of all if there
 * are too few. */
struct room {
	int floor;
	long low, high; /* how many more the library may have below it, and from it on */
};

static struct room find_room(void)
{
	struct rlimit limit = {0};

	getrlimit(RLIMIT_NOFILE, &limit);

	rlim_t soft = fd_table->first_limit ? fd_table->first_limit : limit.rlim_cur;
	rlim_t floor = MIN(MIN(soft, limit.rlim_max / 2), PROGRAM_DESCRIPTORS);

	long low = (long)MIN(floor / 4, LOW_DESCRIPTORS) - (long)fd_table->low_count;
	long high = (long)(MIN(limit.rlim_max, INT_MAX) - floor) - (long)fd_table->high_count;

	return (struct room){(int)floor, MAX(low, 0), MAX(high, 0)};
}

long fd_room(void)
{
	fd_lock();

	struct room room = find_room();

	fd_unlock();
	return room.low + room.high;
}

static bool raise_limit(void)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_NOFILE, &limit) || limit.rlim_cur == limit.rlim_max)
		return false;
	if (!fd_table->first_limit)
		fd_table->first_limit = limit.rlim_cur;
	limit.rlim_cur = limit.rlim_max;
	return !setrlimit(RLIMIT_NOFILE, &limit);
}

static void close_number(int number)
{
	int saved = errno;

	close(number);
	errno = saved;
}

/* In a program that closed its standard streams, what is printed would go down a connection. */
static int copy_from(int number, int least)
{
	least = MAX(least, STDERR_FILENO + 1);

	long copy = syscall(SYS_fcntl, number, F_DUPFD_CLOEXEC, least);

	if (copy < 0 && raise_limit())
		copy = syscall(SYS_fcntl, number, F_DUPFD_CLOEXEC, least);
	if (copy < 0)
		errno = EMFILE;
	return (int)copy;
}

static int renumber(int number, int least)
{
	int copy = copy_from(number, least);

	close_number(number);
	return copy;
}

static int with_slot(int number)
{
	if (number < 0 || make_slot(number))
		return number;
	close_number(number);
	return -1;
}

int fd_copy_aside(int number)
{
	struct room room = find_room();
	int copy = copy_from(number, room.low ? room.floor / 2 : room.floor);

	return with_slot(copy < 0 ? copy_from(number, 0) : copy);
}

static void vacate(int name)
{
	struct fd_slot *slot = fd_known(name), *place = fd_slot(fd_number(name));

	if (!slot->owned || !place)
		return;
	place->name = 0;
	if (!slot->shared)
		--*(slot->low ? &fd_table->low_count : &fd_table->high_count);
}

static void occupy(int name, int number, bool shared)
{
	struct fd_slot *slot = fd_known(name);

	slot->owned = true;
	slot->shared = shared;
	slot->late = fd_table->marker;
	slot->moved_to = number == name ? 0 : number;
	if (number == FD_LOST)
		return;
	fd_known(number)->name = name;
	fd_known(number)->closing = NULL;
	slot->low = number < find_room().floor;
	if (!shared)
		++*(slot->low ? &fd_table->low_count : &fd_table->high_count);
}

void fd_settle(int name, int number)
{
	vacate(name);
	occupy(name, number, false);
}

static void disown(int name)
{
	struct fd_slot *slot = fd_known(name);

	vacate(name);
	slot->owned = false;
	slot->late = false;
	slot->moved_to = slot->waker = 0;
	for (int i = 0; i < FD_WATCHES; i++)
		slot->watches[i].epoll = 0;
}

static void before_fork(void)
{
	lock_between_forks();
	fd_table->forker = pthread_self();
	fd_table->fork_deadline = clock_now() + FORK_PATIENCE;
	fd_unlock();
}

static void after_fork_in_parent(void)
{
	fd_lock();
	if (fd_table->forker == pthread_self())
		fd_table->forker = 0;
	fd_unlock();
}

/* If the child kept the sockets, peers would not see the parent close them or die. */
static void after_fork_in_child(void)
{
	if (fd_table != &own_table)
		return;

	bool has_parted = fd_has_parted();

	/* The lock's holder is not in this process. */
	fd_table->holder = fd_table->forker = 0;
	fd_table->changes = 0;
	fd_lock();
	for (int name = 0; name < fd_table->end; name++) {
		struct fd_slot *slot = fd_slot(name);

		if (slot && slot->users)
			slot->users = 0;
		if (!slot || !slot->owned)
			continue;
		if (!has_parted || !slot->late)
			close_number(fd_number(name));
		disown(name);
	}
	fd_table->process = getpid();
	fd_table->marker = 0;
	fork_generation++;
	fd_unlock();
}

static void follow_forks(void)
{
	if (fd_table != &own_table)
		return;
	fd_table->process = getpid();
	pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

void fd_follow_forks(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, follow_forks);
}

void fd_join_guard(void)
{
	if (!own_table.holder && !own_table.low_count && !own_table.high_count)
		syscall(SYS_getppid, FD_TABLE_QUERY, ROI_VERSION, &fd_table);
}

bool fd_own_begin(void)
{
	fd_follow_forks();
	lock_between_forks();

	struct room room = find_room();

	if (!room.low && !room.high)
		errno = EMFILE;
	return room.low || room.high;
}

static int record(int fd, int least, bool shared)
{
	if (fd >= 0 && fd_has_parted()) {
		close_number(fd);
		errno = EOPNOTSUPP;
		fd = -1;
	}
	if (fd >= 0 && fd < MAX(least, STDERR_FILENO + 1))
		fd = renumber(fd, least);
	/* The number may still be the name of one that has moved. */
	while ((fd = with_slot(fd)) >= 0 && fd_known(fd)->moved_to)
		fd = renumber(fd, fd + 1);
	if (fd >= 0) {
		disown(fd);
		occupy(fd, fd, shared);
	}
	return fd;
}

static bool make_marker(void)
{
	int marker = record(memfd_create("roi-marker", MFD_CLOEXEC), find_room().floor / 2, false);

	if (marker < 0)
		return false;
	fstat(marker, &fd_table->marker_status);
	fd_known(marker)->late = true;
	fd_table->marker = marker;
	return true;
}

long fd_part(void)
{
	int saved = errno;
	bool had_parted = fd_has_parted();
	long error = (fd_table->marker || make_marker()) && !unshare(CLONE_FILES) ? 0 : -errno;

	for (int name = 0; !error && !had_parted && name < fd_table->end; name++)
		if (fd_slot(name) && fd_known(name)->late)
			close_number(fd_number(name));
	errno = saved;
	return error;
}

int fd_own_end(int fd)
{
	struct room room = find_room();

	/* The next may find the numbers below the soft limit all taken. */
	if (fd >= 0 && !room.low)
		raise_limit();
	fd = record(fd, room.low ? 0 : room.floor, false);
	fd_unlock();
	return fd;
}

int fd_share_end(int fd)
{
	fd = record(fd, 0, true);
	fd_unlock();
	return fd;
}

void fd_close(int fd)
{
	if (fd < 0)
		return;
	lock_between_forks();
	if (!fd_is_absent(fd_slot(fd)))
		close_number(fd_number(fd));
	if (fd_slot(fd))
		disown(fd);
	fd_unlock();
}

static int number_in(const struct fd_slot *slot, int fd)
{
	int moved_to = slot ? slot->moved_to : 0;

	return UNLIKELY(moved_to) ? moved_to : fd;
}

int fd_number(int fd)
{
	return number_in(fd_slot(fd), fd);
}

static COLD void await_move(struct fd_slot *slot)
{
	int saved = errno;
	unsigned rounds = 0;

	do {
		slot->users--;
		while (slot->users & FD_MOVING)
			back_off(&rounds);
	} while (slot->users++ & FD_MOVING);
	errno = saved;
}

struct fd_use fd_acquire(int fd)
{
	struct fd_slot *slot = fd_slot(fd);

	if (slot && UNLIKELY(slot->users++ & FD_MOVING))
		await_move(slot);
	return (struct fd_use){slot, fd_is_absent(slot) ? FD_LOST : number_in(slot, fd)};
}

void fd_release(struct fd_use use)
{
	if (use.slot)
		atomic_fetch_sub_explicit(&use.slot->users, 1, memory_order_release);
}

void fd_set_waker(int fd, int waker)
{
	fd_lock();
	fd_known(fd)->waker = waker;
	fd_unlock();
}

static bool replace_watch(struct fd_slot *slot, int old, int epoll, uint32_t events)
{
	for (int i = 0; i < FD_WATCHES; i++) {
		int expected = old;

		if (slot->watches[i].epoll != old ||
		    !atomic_compare_exchange_strong(&slot->watches[i].epoll, &expected, epoll))
			continue;
		if (epoll)
			slot->watches[i].events = events;
		return true;
	}
	return false;
}

void fd_note_watch(int fd, int epoll, uint32_t events)
{
	struct fd_slot *slot = fd_slot(fd);

	if (slot && !replace_watch(slot, epoll, events ? epoll : 0, events) && events)
		replace_watch(slot, 0, epoll, events);
}

void fd_on_close(int fd, void (*closing)(int fd))
{
	fd_lock();

	struct fd_slot *slot = make_slot(fd);

	if (slot)
		slot->closing = closing;
	fd_unlock();
}

int fd_open(const char *path, int flags)
{
	return FD_OWN((int)syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC));
}

void fd_keep(struct kept_file *file, const char *path, int flags)
{
	if (fd_is_kept(file))
		return;
	file->fd = fd_open(path, flags);
	file->generation = fork_generation;
	file->was_opened = file->fd >= 0;
}

/* Not through libc, where the thread could be cancelled. */
char *fd_read_text(const char *path, char *text, size_t size)
{
	int fd = fd_open(path, O_RDONLY);
	long length = fd < 0 ? 0 : FD_USE(fd, syscall(SYS_read, number, text, size - 1));

	fd_close(fd);
	text[MAX(length, 0)] = '\0';
	return text;
}
