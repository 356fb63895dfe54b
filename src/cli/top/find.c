/* Finds this user's roi processes: those that hold a listener which their network namespace lists. */
#include "base/cluster.h"
#include "base/fd.h"
#include "cli/common/namespace.h"
#include "cli/top/top.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { PATH_SIZE = 64 };

const char *top_wanted;

struct namespace_listeners {
	ino_t inode;
	struct monitor_listener *listeners;
	size_t count;
};

struct search {
	struct namespace_listeners *namespaces;
	size_t count;
	ino_t own_namespace;
};

struct path {
	char text[PATH_SIZE];
};

static struct path path_of(pid_t pid, const char *file)
{
	struct path path;

	snprintf(path.text, sizeof(path.text), "/proc/%d/%s", pid, file);
	return path;
}

static void note_listener(const struct monitor_listener *found, void *context)
{
	struct namespace_listeners *space = context;

	space->listeners = top_grow(space->listeners, space->count, sizeof(*found));
	space->listeners[space->count++] = *found;
}

static const struct namespace_listeners *listeners_in(struct search *search, ino_t inode, pid_t member)
{
	for (size_t i = 0; i < search->count; i++)
		if (search->namespaces[i].inode == inode)
			return &search->namespaces[i];
	search->namespaces = top_grow(search->namespaces, search->count, sizeof(*search->namespaces));

	struct namespace_listeners *space = &search->namespaces[search->count++];

	*space = (struct namespace_listeners){.inode = inode};
	monitor_each_listener(path_of(member, "net/unix").text, note_listener, space);
	return space;
}

static const struct monitor_listener *listener_held_by(pid_t pid,
						       const struct namespace_listeners *space)
{
	DIR *descriptors = space->count ? opendir(path_of(pid, "fd").text) : NULL;
	const struct monitor_listener *held = NULL;

	for (struct dirent *entry; descriptors && !held && (entry = readdir(descriptors));) {
		char target[sizeof(held->inode)] = "";

		if (readlinkat(dirfd(descriptors), entry->d_name, target, sizeof(target) - 1) < 0)
			continue;
		for (size_t i = 0; i < space->count; i++)
			if (!strcmp(space->listeners[i].inode, target))
				held = &space->listeners[i];
	}
	if (descriptors)
		closedir(descriptors);
	return held;
}

static void read_name_and_state(struct top_process *process)
{
	static const enum reach reaches[] = {[PROCESS_GONE] = REACH_GONE,
					     [PROCESS_STOPPED] = REACH_STOPPED,
					     [PROCESS_RUNNING] = REACH_SILENT};

	process->reach = reaches[monitor_look_at(process->pid, process->name)];
}

/* Takes over `fd`. */
static void call(struct top_process *process, const struct monitor_listener *listener, int fd)
{
	int error = fd < 0 ? errno : monitor_call(fd, listener);

	if (error == ECONNREFUSED)
		process->reach = REACH_GONE;
	if (error)
		fd_close(fd);
	else
		process->fd = fd;
}

static int make_socket(void)
{
	return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

/* The network of a cluster, seen from outside, is open only through its user namespace, and from that
 * there is no return. So a child that shares the descriptors goes, and puts its socket in the place of
 * ours. */
static void call_across_namespaces(struct top_process *process, const struct monitor_listener *listener)
{
	int fd = make_socket(), status = EXIT_FAILURE;
	pid_t child = fd < 0 ? -1 : (pid_t)syscall(SYS_clone, (long)CLONE_FILES, 0L, 0L, 0L, 0L);

	if (!child) {
		bool entered =
			enter_namespace(process->pid, "net") ||
			(enter_namespace(process->pid, "user") && enter_namespace(process->pid, "net"));
		int there = entered ? make_socket() : -1;

		status = there < 0 || dup3(there, fd, O_CLOEXEC) < 0;
		close(there);
		syscall(SYS_exit, status);
	}
	while (child > 0 && waitpid(child, &status, __WALL) < 0 && errno == EINTR)
		;
	if (!status)
		return call(process, listener, fd);
	fd_close(fd);
	process->reach = REACH_OTHER_NAMESPACE;
}

/* The kernel keeps 15 bytes of a name. */
static bool is_wanted(const struct top_process *process)
{
	enum { KEPT = 15 };
	char pid[PATH_SIZE];

	if (!top_wanted)
		return true;
	snprintf(pid, sizeof(pid), "%d", process->pid);
	return !strcmp(top_wanted, pid) || !strcmp(top_wanted, process->name) ||
	       !strncmp(basename(top_wanted), process->name, KEPT);
}

static void consider(struct search *search, pid_t pid, struct survey *survey)
{
	struct top_process process = {.pid = pid, .fd = -1};
	struct stat directory, space;

	if (stat(path_of(pid, "").text, &directory) || directory.st_uid != geteuid() ||
	    stat(path_of(pid, "ns/net").text, &space))
		return;

	const struct monitor_listener *listener =
		listener_held_by(pid, listeners_in(search, space.st_ino, pid));

	if (!listener)
		return;
	read_name_and_state(&process);
	if (!is_wanted(&process) || !strcmp(process.name, CLUSTER_KEEPER_NAME))
		return;
	if (process.reach == REACH_SILENT && space.st_ino == search->own_namespace)
		call(&process, listener, make_socket());
	else if (process.reach == REACH_SILENT)
		call_across_namespaces(&process, listener);
	survey->processes = top_grow(survey->processes, survey->count, sizeof(process));
	survey->processes[survey->count++] = process;
}

void survey_find(struct survey *survey)
{
	struct stat own = {0};
	DIR *processes = stat("/proc/self/ns/net", &own) ? NULL : opendir("/proc");
	struct search search = {.own_namespace = own.st_ino};

	for (struct dirent *entry; processes && (entry = readdir(processes));) {
		pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);

		if (pid > 0)
			consider(&search, pid, survey);
	}
	if (processes)
		closedir(processes);
	for (size_t i = 0; i < search.count; i++)
		free(search.namespaces[i].listeners);
	free(search.namespaces);
}
