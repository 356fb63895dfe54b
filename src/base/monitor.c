#include "base/monitor.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define END_TEXT(text) ((text)[sizeof(text) - 1] = '\0')

enum { LINE_SIZE = 512 };

static struct ucred peer_of(int fd)
{
	struct ucred peer = {.uid = (uid_t)-1};

	getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
	return peer;
}

bool monitor_peer_is_own_user(int fd)
{
	return peer_of(fd).uid == geteuid();
}

pid_t monitor_peer(int fd)
{
	return peer_of(fd).pid;
}

void monitor_each_listener(const char *table,
			   void (*visit)(const struct monitor_listener *listener, void *context),
			   void *context)
{
	FILE *stream = fopen(table, "re");
	char line[LINE_SIZE], flags[16], inode[24];
	struct monitor_listener found;

	while (stream && fgets(line, sizeof(line), stream)) {
		if (!strstr(line, " @" MONITOR_PREFIX) ||
		    sscanf(line, "%*s %*s %*s %15s %*s %*s %20s @%63s", flags, inode, found.name) !=
			    3 ||
		    strcmp(flags, "00010000") != 0) /* listening */
			continue;
		snprintf(found.inode, sizeof(found.inode), "socket:[%.20s]", inode);
		visit(&found, context);
	}
	if (stream)
		fclose(stream);
}

int monitor_call(int fd, const struct monitor_listener *listener)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	size_t length = strlen(listener->name),
	       size = offsetof(struct sockaddr_un, sun_path) + 1 + length;

	memcpy(address.sun_path + 1, listener->name, length);
	if (connect(fd, (struct sockaddr *)&address, (socklen_t)size))
		return errno;
	return monitor_peer_is_own_user(fd) ? 0 : EACCES;
}

void monitor_ask_for_pages(int fd)
{
	shutdown(fd, SHUT_WR);
}

/* "PID (NAME) STATE ...", where the name may hold anything. */
enum process_state monitor_look_at(pid_t pid, char name[MONITOR_NAME_SIZE])
{
	char path[32], line[LINE_SIZE] = "";

	snprintf(path, sizeof(path), "/proc/%d/stat", pid);

	int fd = open(path, O_RDONLY | O_CLOEXEC);
	bool was_read = fd >= 0 && read(fd, line, sizeof(line) - 1) > 0;
	const char *start = strchr(line, '('), *end = strrchr(line, ')');

	if (fd >= 0)
		close(fd);
	if (!was_read || !start || !end || strlen(end) < 3)
		return PROCESS_GONE;
	snprintf(name, MONITOR_NAME_SIZE, "%.*s", (int)(end - start - 1), start + 1);
	return end[2] == 'T' || end[2] == 't' ? PROCESS_STOPPED : PROCESS_RUNNING;
}

static int receive_error(ssize_t size)
{
	return size < 0 && errno == EAGAIN ? EAGAIN : ECONNRESET;
}

int monitor_take_summary(int fd, struct monitor_summary *summary)
{
	ssize_t size = recv(fd, summary, sizeof(*summary), MSG_TRUNC | MSG_DONTWAIT);

	if (size <= 0)
		return receive_error(size);
	if (size != sizeof(*summary) || summary->version != MONITOR_VERSION ||
	    summary->count > MAX_NICS)
		return EPROTO;
	END_TEXT(summary->host);
	for (uint32_t i = 0; i < summary->count; i++)
		END_TEXT(summary->devices[i].name);
	return 0;
}

int monitor_take_page(int fd, struct monitor_page *page)
{
	ssize_t size = recv(fd, page, sizeof(*page), MSG_TRUNC | MSG_DONTWAIT);

	if (size <= 0)
		return receive_error(size);
	if ((size_t)size < monitor_page_size(0) || page->version != MONITOR_VERSION ||
	    page->count > MONITOR_PAGE_QPS || (size_t)size != monitor_page_size(page->count))
		return EPROTO;
	for (uint32_t i = 0; i < page->count; i++) {
		END_TEXT(page->qps[i].report.link);
		END_TEXT(page->qps[i].report.peer);
		END_TEXT(page->qps[i].report.cause);
	}
	return 0;
}

int monitor_take_lanes(int fd, struct monitor_lanes *page)
{
	ssize_t size = recv(fd, page, sizeof(*page), MSG_TRUNC | MSG_DONTWAIT);

	if (size <= 0)
		return receive_error(size);
	if (size != sizeof(*page) || page->version != MONITOR_VERSION ||
	    page->count > MONITOR_PAGE_LANES)
		return EPROTO;
	for (uint32_t i = 0; i < page->count; i++) {
		if (page->lanes[i].state >= MONITOR_LANE_STATES)
			return EPROTO;
		END_TEXT(page->lanes[i].local);
		END_TEXT(page->lanes[i].peer);
	}
	return 0;
}
