/* Event channels, and the table that finds one by its descriptor. */
#include "base/fd.h"
#include "verbs/cm/cm.h"
#include "verbs/cm/internal.h"

#include "base/mutex.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { PAGE_ENTRIES = 4096, PAGES = 4096 };

typedef _Atomic(struct cm_channel *) channel_entry;

/* Every write() and close() of the program reads this. It changes under the lock, and pages stay. */
static _Atomic(channel_entry *) pages[PAGES];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* The process that this memory belongs to. A child of vfork() sees its parent here. */
static pid_t process;

/* Its descriptor has been looked at since the lock was taken. */
static struct cm_channel *just_found;

void cm_lock(void)
{
	pthread_mutex_lock(&lock);
}

void cm_unlock(void)
{
	just_found = NULL;
	pthread_mutex_unlock(&lock);
}

/* Another thread may have been in the middle of a command, so the child leaves the parent's ids and
 * events untouched. It keeps the table, to know the channels that it inherited. */
static void forget_parent(void)
{
	process = getpid();
	pthread_mutex_init(&lock, NULL);
	cm_ids_after_fork();
	cm_groups_after_fork();
	cm_timewait_after_fork();
	cm_seeking_after_fork();
}

static void watch_forks(void)
{
	process = getpid();
	pthread_atfork(NULL, NULL, forget_parent);
}

static channel_entry *entry_of(int fd)
{
	if ((unsigned)fd >= PAGES * PAGE_ENTRIES)
		return NULL;
	channel_entry *page = atomic_load_explicit(&pages[fd / PAGE_ENTRIES], memory_order_acquire);
	return page ? &page[fd % PAGE_ENTRIES] : NULL;
}

static struct cm_channel *last_seen_at(int fd)
{
	channel_entry *entry = entry_of(fd);

	return entry ? atomic_load_explicit(entry, memory_order_relaxed) : NULL;
}

bool cm_knows(int fd)
{
	return last_seen_at(fd) != NULL;
}

static bool has_status(const struct cm_channel *channel, const struct stat *status)
{
	return status->st_dev == channel->eventfd_device && status->st_ino == channel->eventfd_inode;
}

/* fstat() would come back here through its hook. */
static int eventfd_status(int fd, struct stat *status)
{
	return fstatat(fd, "", status, AT_EMPTY_PATH);
}

static bool is_intact(const struct cm_channel *channel)
{
	struct stat status;

	return eventfd_status(channel->fd, &status) == 0 && has_status(channel, &status);
}

struct cm_channel *cm_channel_find(int fd)
{
	struct cm_channel *channel = last_seen_at(fd);

	just_found = channel && is_intact(channel) ? channel : NULL;
	return just_found;
}

bool cm_channel_is_inherited(const struct cm_channel *channel)
{
	return channel->generation != face_generation;
}

static bool may_signal(const struct cm_channel *channel)
{
	return channel->fd >= 0 && (channel == just_found || is_intact(channel));
}

void cm_channel_add(struct cm_channel *channel, struct cm_event *event)
{
	ASSERT_LOCKED(&lock);
	list_append(&channel->events, &event->in_channel);
	/* For each event, since an edge-triggered epoll expects that. */
	if (may_signal(channel))
		eventfd_write(channel->fd, 1);
	if (channel->waiters)
		sem_post(&channel->arrival);
}

void cm_channel_remove(struct cm_channel *channel, struct cm_event *event)
{
	ASSERT_LOCKED(&lock);
	eventfd_t count;

	list_remove(&event->in_channel);
	if (!list_is_empty(&channel->events) || !may_signal(channel))
		return;
	/* The write keeps the read from blocking, even if the program has read the descriptor. */
	if (eventfd_write(channel->fd, 1) == 0)
		eventfd_read(channel->fd, &count);
}

static void free_if_unused(struct cm_channel *channel)
{
	if (channel->fd >= 0 || channel->waiters)
		return;
	sem_destroy(&channel->arrival);
	free(channel);
}

static void wait_cancelled(void *argument)
{
	struct cm_channel *channel = argument;

	cm_lock();
	channel->waiters--;
	free_if_unused(channel);
	cm_unlock();
}

/* sem_wait() treats signals as the kernel's device does: SA_RESTART decides. */
static int sleep_unlocked(struct cm_channel *channel, int cancel_state)
{
	volatile int error = 0;

	channel->waiters++;
	cm_unlock();
	pthread_cleanup_push(wait_cancelled, channel);
	pthread_setcancelstate(cancel_state, NULL);
	if (sem_wait(&channel->arrival) != 0)
		error = errno;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
	pthread_cleanup_pop(0);
	cm_lock();
	channel->waiters--;
	return error;
}

/* Closing the descriptor does not end a wait, here as in the kernel. Programs close the channel under
 * their event thread on the way out, and would report an error if it did. */
int cm_channel_wait(struct cm_channel *channel, int cancel_state)
{
	int error = 0;

	channel->reader = gettid();
	if (list_is_empty(&channel->events) && (fcntl(channel->fd, F_GETFL) & O_NONBLOCK))
		return EAGAIN;
	while (!error && list_is_empty(&channel->events))
		error = sleep_unlocked(channel, cancel_state);
	if (error)
		free_if_unused(channel);
	return error;
}

bool cm_channel_has_blocking_reader(const struct cm_channel *channel)
{
	return channel->reader && channel->reader != gettid() &&
	       !(fcntl(channel->fd, F_GETFL) & O_NONBLOCK);
}

static void forget(int fd, struct list *doomed)
{
	struct cm_channel *channel = last_seen_at(fd);
	struct cm_id *id;

	if (!channel)
		return;
	atomic_store_explicit(entry_of(fd), NULL, memory_order_relaxed);
	if (cm_channel_is_inherited(channel))
		return;
	channel->fd = -1;
	while ((id = LIST_FIRST_OF(&channel->ids, struct cm_id, in_channel)))
		cm_id_unlink(id, doomed);
	free_if_unused(channel);
}

static int remember(struct cm_channel *channel, struct list *doomed)
{
	int fd = channel->fd;

	if (fd >= PAGES * PAGE_ENTRIES)
		return EMFILE;
	if (!entry_of(fd)) {
		channel_entry *page = calloc(PAGE_ENTRIES, sizeof(*page));

		if (!page)
			return ENOMEM;
		atomic_store_explicit(&pages[fd / PAGE_ENTRIES], page, memory_order_release);
	}
	forget(fd, doomed);
	atomic_store_explicit(entry_of(fd), channel, memory_order_relaxed);
	return 0;
}

static int attach(int fd, dev_t number)
{
	struct stat status;
	struct list doomed;

	if (eventfd_status(fd, &status) != 0)
		return errno;
	struct cm_channel *channel = malloc(sizeof(*channel));
	if (!channel)
		return ENOMEM;
	*channel = (struct cm_channel){.fd = fd,
				       .number = number,
				       .eventfd_device = status.st_dev,
				       .eventfd_inode = status.st_ino,
				       .generation = face_generation};
	sem_init(&channel->arrival, 0, 0);
	list_init(&channel->events);
	list_init(&channel->ids);
	list_init(&doomed);

	cm_lock();
	int error = remember(channel, &doomed);
	cm_unlock();
	cm_ids_free(&doomed);
	if (error)
		free(channel);
	else
		fd_on_close(fd, cm_release);
	return error;
}

int cm_open(int flags, dev_t number)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (!face_device(0))
		return -1;
	pthread_once(&once, watch_forks);
	face_set_connection_handler(cm_report);

	int fd = eventfd(0, EFD_CLOEXEC | (flags & O_NONBLOCK ? EFD_NONBLOCK : 0));
	int error = fd < 0 ? 0 : attach(fd, number);
	if (!error)
		return fd;
	close(fd);
	errno = error;
	return -1;
}

void cm_describe(int fd, struct stat *status)
{
	cm_lock();
	struct cm_channel *channel = last_seen_at(fd);
	if (channel && has_status(channel, status)) {
		status->st_mode = S_IFCHR | 0666;
		status->st_rdev = channel->number;
	}
	cm_unlock();
}

void cm_release(int fd)
{
	struct list doomed;
	int cancel_state;

	if (getpid() != process)
		return;
	list_init(&doomed);
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	cm_lock();
	forget(fd, &doomed);
	cm_unlock();
	cm_ids_free(&doomed);
	pthread_setcancelstate(cancel_state, NULL);
}
