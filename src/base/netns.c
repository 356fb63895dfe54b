#include "base/netns.h"

#include "base/error.h"
#include "base/fd.h"
#include "base/thread.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

struct netns {
	roi_zone zone; /* 0 while the entry is free */
	unsigned references;
	int fd;
	ino_t inode;
};

struct socket_job {
	int netns_fd;
	int domain, type, protocol;
	int fd, error;
};

static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static struct netns table[NETNS_MAX];
static roi_zone last_zone;

static void forget_parent(void)
{
	pthread_mutex_init(&table_lock, NULL);
	memset(table, 0, sizeof(table));
}

static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, forget_parent);
}

static void lock_table(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, watch_forks);
	pthread_mutex_lock(&table_lock);
}

static struct netns *find(roi_zone zone)
{
	for (size_t i = 0; i < NETNS_MAX; i++)
		if (table[i].zone == zone)
			return &table[i];
	return NULL;
}

/* Not through libc: librspreload hooks socket(), and would put this socket on RDMA. */
static int make_socket(int domain, int type, int protocol)
{
	return FD_OWN((int)syscall(SYS_socket, domain, type | SOCK_NONBLOCK | SOCK_CLOEXEC, protocol));
}

static void *enter_and_make_socket(void *argument)
{
	struct socket_job *job = argument;

	if (setns(job->netns_fd, CLONE_NEWNET) == 0)
		job->fd = make_socket(job->domain, job->type, job->protocol);
	job->error = errno;
	return NULL;
}

/* A socket stays in the namespace that it was made in, so a thread enters for that one call. */
static int socket_in(int netns_fd, int domain, int type, int protocol)
{
	struct socket_job job = {netns_fd, domain, type, protocol, .fd = -1};
	int error = thread_call(enter_and_make_socket, &job);

	errno = error ? error : job.error;
	return job.fd;
}

static roi_status check_entry(int fd, const char *path)
{
	int probe = socket_in(fd, AF_UNIX, SOCK_DGRAM, 0);

	if (probe >= 0) {
		fd_close(probe);
		return ROI_OK;
	}
	if (errno == EINVAL)
		return fail(ROI_INVALID, "%s is not a network namespace", path);
	if (errno == EPERM)
		return fail(ROI_DENIED, "entering the network namespace %s needs CAP_SYS_ADMIN", path);
	return fail_errno(errno, "cannot enter the network namespace %s", path);
}

/* Takes over `fd`. Returns 0 if the table is full. */
static roi_zone add(int fd, ino_t inode)
{
	struct netns *entry = NULL;

	lock_table();
	for (size_t i = 0; i < NETNS_MAX && !entry; i++)
		if (table[i].zone && table[i].inode == inode)
			entry = &table[i];
	if (!entry && (entry = find(0))) {
		*entry = (struct netns){.zone = ++last_zone, .fd = fd, .inode = inode};
		fd = -1;
	}
	if (entry)
		entry->references++;
	roi_zone zone = entry ? entry->zone : 0;
	pthread_mutex_unlock(&table_lock);
	fd_close(fd);
	return zone;
}

static bool is_home(const struct stat *file)
{
	struct stat home;

	return stat("/proc/self/ns/net", &home) == 0 && home.st_dev == file->st_dev &&
	       home.st_ino == file->st_ino;
}

roi_status netns_open(const char *path, roi_zone *zone)
{
	struct stat file;
	int fd = FD_OWN(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));

	if (fd < 0 || FD_USE(fd, fstat(number, &file)) < 0) {
		fd_close(fd);
		if (errno == ENOENT)
			return fail(ROI_NOT_FOUND, "there is no network namespace at %s", path);
		return fail_errno(errno, "cannot open the network namespace %s", path);
	}
	*zone = 0;
	bool home = is_home(&file);
	roi_status status = home ? ROI_OK : check_entry(fd, path);
	if (home || status) {
		fd_close(fd);
		return status;
	}
	*zone = add(fd, file.st_ino);
	return *zone ? ROI_OK : fail(ROI_LIMIT, "%d zones are open, which is the limit", NETNS_MAX);
}

/* Returns the namespace's descriptor, or -1. */
static int hold(roi_zone zone)
{
	lock_table();
	struct netns *entry = find(zone);
	if (entry)
		entry->references++;
	int fd = entry ? entry->fd : -1;
	pthread_mutex_unlock(&table_lock);
	return fd;
}

bool netns_hold(roi_zone zone)
{
	return !zone || hold(zone) >= 0;
}

bool netns_drop(roi_zone zone)
{
	int unused = -1;

	if (!zone)
		return true;
	lock_table();
	struct netns *entry = find(zone);
	if (entry && --entry->references == 0) {
		unused = entry->fd;
		entry->zone = 0;
	}
	pthread_mutex_unlock(&table_lock);
	fd_close(unused);
	return entry != NULL;
}

uint32_t netns_list(roi_zone zones[NETNS_MAX + 1])
{
	uint32_t count = 0;

	zones[count++] = 0;
	lock_table();
	for (size_t i = 0; i < NETNS_MAX; i++)
		if (table[i].zone)
			zones[count++] = table[i].zone;
	pthread_mutex_unlock(&table_lock);
	return count;
}

int netns_socket(roi_zone zone, int domain, int type, int protocol)
{
	if (!zone)
		return make_socket(domain, type, protocol);

	int netns_fd = hold(zone);
	if (netns_fd < 0) {
		errno = ENOENT;
		return -1;
	}
	int fd = socket_in(netns_fd, domain, type, protocol);
	int error = errno;
	netns_drop(zone);
	errno = error;
	return fd;
}

void netns_keep_to_host(roi_zone zone, int fd)
{
	static const char loopback[] = "lo";

	if (!zone && strcmp(settings()->interface, loopback) == 0)
		setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, loopback, sizeof loopback);
}

struct port_range netns_local_ports(roi_zone zone)
{
	struct port_range range = {32768, 60999};
	char line[32], *rest;

	if (!zone && *fd_read_text("/proc/sys/net/ipv4/ip_local_port_range", line, sizeof line)) {
		range.first = (uint16_t)strtoul(line, &rest, 10);
		range.last = (uint16_t)strtoul(rest, NULL, 10);
	}
	return range;
}
