/* The library's descriptors. They are close-on-exec, a child of fork() closes them, and when there
 * are many they move above the program's own, raising the soft limit if need be.
 *
 * A program may take any number with dup2(), and the descriptor that had it then moves (fd_guard.c).
 * Its first number stays its name, so its owner never knows. The calls in base/direct/ take names.
 * Any other goes inside FD_USE. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Wraps a call that makes a close-on-exec descriptor without blocking: FD_OWN(eventfd(0, EFD_CLOEXEC)).
 * Gives the descriptor's name, or -1 with errno. No fork() or signal comes in between. */
#define FD_OWN(call) fd_own_end(fd_own_begin() ? (call) : -1)

/* The same for one that the program is told of. It stays among the program's own, and if the program
 * closes it the library goes on with a copy. */
#define FD_SHARE(call) fd_share_end((fd_own_begin(), (call)))

/* False, with errno, if all that are left are the program's. An end must follow in either case. */
bool fd_own_begin(void);
int fd_own_end(int fd);
int fd_share_end(int fd);

/* How many more the library may own, if the program keeps to its own share. */
long fd_room(void);

/* Closes an owned descriptor, keeping errno. -1 is ignored. */
void fd_close(int fd);

/* Opens and owns a file. Unlike open(), it is no cancellation point. */
int fd_open(const char *path, int flags);

/* Reads the start of a small file, such as one of /proc's. It gives `text`, which is empty if that
 * fails. */
char *fd_read_text(const char *path, char *text, size_t size);

/* Gives the result of `call`, in which `number` is the descriptor's and stays so:
 * FD_USE(fd, fstat(number, &status)). The call must not block for long, nor be cancelled. */
#define FD_USE(fd, call)                             \
	({                                           \
		struct fd_use use_ = fd_acquire(fd); \
		int number = use_.number;            \
		__auto_type result_ = (call);        \
                                                     \
		fd_release(use_);                    \
		result_;                             \
	})

struct fd_use {
	struct fd_slot *slot;
	int number;
};

/* A descriptor that is not owned stands for itself. Both keep errno. */
struct fd_use fd_acquire(int fd);
void fd_release(struct fd_use use);

/* The number that it has at this moment, for a call that does no harm if that changes. */
int fd_number(int fd);

/* Says that a call which blocks on `fd` returns when the eventfd `waker` is written. */
void fd_set_waker(int fd, int waker);

/* With `fd` held: says that `epoll` watches it for `events` under its name, or with 0 no longer. */
void fd_note_watch(int fd, int epoll, uint32_t events);

/* Calls `closing` when the program next closes or replaces this descriptor of its own. */
void fd_on_close(int fd, void (*closing)(int fd));

/* Rises in a child of fork(). State made under another generation is the parent's. */
extern unsigned fork_generation;

/* A file that stays open for as long as the process that opened it. It starts as zeros. */
struct kept_file {
	bool was_opened;
	unsigned generation;
	int fd;
};

static inline bool fd_is_kept(const struct kept_file *file)
{
	return file->was_opened && file->generation == fork_generation;
}

/* Opens it, unless this process has. */
void fd_keep(struct kept_file *file, const char *path, int flags);

/* Starts counting forks, as the first FD_OWN does. */
void fd_follow_forks(void);

/* For libroi: keeps the program's calls off the descriptors. False as for intercept(). */
bool fd_guard(void);

/* For another library with a copy of base/, before it owns any: puts its own under libroi's guard. */
void fd_join_guard(void);
