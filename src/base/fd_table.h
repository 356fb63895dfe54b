/* What fd.c and fd_guard.c share. Signal handlers come here, so nothing uses malloc() or a mutex. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

enum { FD_PAGE_SLOTS = 1024, FD_PAGES = 4096, FD_WATCHES = 4, FD_MOVING = 1 << 30, FD_LOST = -1 };

/* libroi exports only its interface. Another copy of base/ finds the table by a getppid() call that
 * has this, its version and a place for the answer as arguments. */
#define FD_TABLE_QUERY 0x726f692d66647321L

/* No descriptor of ours is 0, so that stands for none. */
struct fd_slot {
	/* Of the descriptor that has this name. */
	_Alignas(64) atomic_uint users; /* with FD_MOVING, which keeps new ones out */
	atomic_int moved_to;		/* or FD_LOST */
	atomic_bool late;		/* a thread that has parted has no copy of it */
	int waker;
	bool owned, shared, low;
	struct {
		atomic_int epoll;
		uint32_t events;
	} watches[FD_WATCHES];

	/* Of the descriptor that has this number. */
	atomic_int name;
	void (*_Atomic closing)(int fd);
};

struct fd_table {
	_Atomic pthread_t holder;
	atomic_uint changes; /* odd while the kernel's table and this one may differ */
	_Atomic pid_t process;
	atomic_int end; /* of the slots in use */

	/* From the first parting on: a file that is open only in the threads that have not parted. */
	atomic_int marker;
	struct stat marker_status;

	/* Under the lock. */
	uint64_t signal_mask;
	int cancel_state;
	pthread_t forker;
	uint64_t fork_deadline;
	unsigned low_count, high_count;
	unsigned long first_limit; /* the soft one, once it has been raised */

	struct fd_slot *_Atomic pages[FD_PAGES];
};

extern struct fd_table *fd_table;

/* NULL if no number near this one has been in use. */
static inline struct fd_slot *fd_slot(int number)
{
	struct fd_slot *page = (unsigned)number < FD_PAGES * FD_PAGE_SLOTS
				       ? fd_table->pages[number / FD_PAGE_SLOTS]
				       : NULL;

	return page ? &page[number % FD_PAGE_SLOTS] : NULL;
}

/* For a number that has been in use. */
static inline struct fd_slot *fd_known(int number)
{
	return &fd_table->pages[number / FD_PAGE_SLOTS][number % FD_PAGE_SLOTS];
}

/* Blocks signals and cancellation too. Both keep errno. */
void fd_lock(void);
void fd_unlock(void);

/* A thread that has unshared its descriptors has parted from ours, and so have those that it starts.
 * It can use the descriptors that it took along, and no others. */
bool fd_has_parted(void);

/* Whether this thread lacks the descriptor that has the name of this slot. */
static inline bool fd_is_absent(const struct fd_slot *slot)
{
	return slot && __builtin_expect(slot->late, false) && fd_has_parted();
}

/* Under the lock: makes the caller part. 0 or a negative errno. */
long fd_part(void);

/* Under the lock: a second number for a descriptor, which has a slot and is out of the program's way
 * if there is room. -1 with errno. */
int fd_copy_aside(int number);

/* Under the lock: records where the descriptor `name` is from now on. */
void fd_settle(int name, int number);
