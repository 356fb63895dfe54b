/* manager_load NODES SECONDS: starts a fabric manager on loopback and registers that many nodes, each
 * with a connection, a service, a group and a subscription to every notice. It kills and restarts the
 * manager, times their reregistration, all at once, and then holds them. Figures are "name value"
 * lines. */
#include "base/clock.h"
#include "base/error.h"
#include "fabric/channel.h"
#include "fabric/endpoint.h"

#include <err.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { HELLO_ID = 1, UPDATE_ID, LAST_ID, HEARTBEAT_ID, EVENTS = 256, GROUPS = 100 };

#define PATIENCE (60 * SECOND)

static struct {
	struct fabric_channel *nodes;
	size_t count, registered, next_beat;
	uint64_t beat_time;
	int epoll;
	pid_t manager;
	char address[ROI_NAME_SIZE];
} load = {.address = "127.0.0.1:0"};

static void start_manager(void)
{
	char self[PATH_MAX], roi[PATH_MAX + 16], line[128];
	int ends[2];

	if (!realpath("/proc/self/exe", self) || pipe(ends) || (load.manager = fork()) < 0)
		err(1, "cannot start a manager");
	snprintf(roi, sizeof roi, "%s/../bin/roi", dirname(self));
	if (!load.manager) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		dup2(ends[1], STDOUT_FILENO);
		execl(roi, roi, "manager", "--listen", load.address, NULL);
		err(1, "%s", roi);
	}
	close(ends[1]);

	FILE *output = fdopen(ends[0], "r");

	if (!output || !fgets(line, sizeof line, output) ||
	    sscanf(line, "listening on %63s", load.address) != 1)
		errx(1, "the manager did not start");
	fclose(output);
}

static void kill_manager(void)
{
	kill(load.manager, SIGKILL);
	waitpid(load.manager, NULL, 0);
	for (size_t i = 0; i < load.count; i++)
		fabric_channel_close(&load.nodes[i]);
}

static void flush(struct fabric_channel *node, int operation)
{
	if (!fabric_channel_flush(node))
		errx(1, "node %td lost the manager: %s", node - load.nodes, node->failure);

	struct epoll_event event = {fabric_channel_events(node), {.ptr = node}};

	if (epoll_ctl(load.epoll, operation, node->stream->fd, &event))
		err(1, "epoll_ctl");
}

static void send_registration(struct fabric_channel *node, uint32_t number, uint8_t flags)
{
	roi_gid gid = {{[10] = 0xff,
			0xff,
			10,
			(uint8_t)(number >> 16),
			(uint8_t)(number >> 8),
			(uint8_t)number}};
	struct fabric_message offer = {.kind = FABRIC_OFFER_SERVICE, .id = UPDATE_ID};

	snprintf(offer.service.name, sizeof offer.service.name, "service-%u", number);
	fabric_channel_send(node, &(struct fabric_message){FABRIC_HELLO, 0, HELLO_ID,
							   .hello = {FABRIC_MAGIC, FABRIC_VERSION}});
	fabric_channel_send(node, &(struct fabric_message){
					  FABRIC_REGISTER, flags, UPDATE_ID,
					  .node = {.id = number + 1, .gid_count = 1, .gids = {gid}}});
	fabric_channel_send(node, &offer);
	fabric_channel_send(
		node, &(struct fabric_message){FABRIC_JOIN, flags, UPDATE_ID,
					       .group.mgid = {{0xff, 0x12, [15] = number % GROUPS}}});
	fabric_channel_send(
		node, &(struct fabric_message){FABRIC_SUBSCRIBE, 0, LAST_ID, .topics = UINT32_MAX});
}

static void serve(struct fabric_channel *node, uint32_t events)
{
	struct fabric_message message;

	fabric_channel_on_event(node, events);
	while (fabric_channel_receive(node, &message)) {
		if (message.kind == FABRIC_DONE && message.done.result)
			errx(1, "node %td was refused: %s", node - load.nodes, message.done.cause);
		load.registered += message.kind == FABRIC_DONE && message.id == LAST_ID;
	}
	flush(node, EPOLL_CTL_MOD);
}

/* Each node sends one heartbeat a second. */
static void send_due_heartbeats(void)
{
	for (uint64_t now = clock_now(); load.beat_time < now; load.beat_time += SECOND / load.count) {
		struct fabric_channel *node = &load.nodes[load.next_beat++ % load.count];

		if (!node->stream)
			continue;
		fabric_channel_send(
			node, &(struct fabric_message){.kind = FABRIC_HEARTBEAT, .id = HEARTBEAT_ID});
		flush(node, EPOLL_CTL_MOD);
	}
}

static void take_turn(int wait_ms)
{
	struct epoll_event events[EVENTS];
	int count = epoll_wait(load.epoll, events, EVENTS, wait_ms);

	for (int i = 0; i < count; i++)
		serve(events[i].data.ptr, events[i].events);
	send_due_heartbeats();
}

static double register_all(uint8_t flags)
{
	struct fabric_endpoints manager;
	uint64_t start = load.beat_time = clock_now();

	load.registered = 0;
	if (fabric_resolve(load.address, &manager))
		errx(1, "%s", error_message());
	for (uint32_t number = 0; number < load.count; number++) {
		struct stream *stream;

		if (stream_dial(&(struct stream_route){.peer = manager.addresses[0]}, &stream))
			errx(1, "%s", error_message());
		fabric_channel_init(&load.nodes[number], stream, NULL);
		send_registration(&load.nodes[number], number, flags);
		flush(&load.nodes[number], EPOLL_CTL_ADD);
		if (number % EVENTS == 0)
			take_turn(0);
	}
	while (load.registered < load.count) {
		if (clock_now() - start > PATIENCE)
			errx(1, "only %zu nodes have registered", load.registered);
		take_turn(10);
	}
	return (double)(clock_now() - start) / SECOND;
}

static double manager_cpu_seconds(void)
{
	clockid_t clock;
	struct timespec used;

	if (clock_getcpuclockid(load.manager, &clock) || clock_gettime(clock, &used))
		errx(1, "cannot read the manager's clock");
	return (double)used.tv_sec + (double)used.tv_nsec / SECOND;
}

static double manager_memory_kib(void)
{
	char path[64], line[128];
	double kib = 0;

	snprintf(path, sizeof path, "/proc/%d/status", load.manager);

	FILE *status = fopen(path, "r");

	if (!status)
		err(1, "%s", path);
	while (fgets(line, sizeof line, status))
		if (!strncmp(line, "VmRSS:", 6))
			kib = strtod(line + 6, NULL);
	fclose(status);
	return kib;
}

/* Returns the manager's load, in percent of a core. */
static double hold(uint64_t seconds)
{
	double before = manager_cpu_seconds();

	for (uint64_t end = clock_now() + seconds * SECOND; clock_now() < end;)
		take_turn(10);
	return (manager_cpu_seconds() - before) * 100 / (double)MAX(seconds, 1);
}

int main(int count, char **arguments)
{
	if (count != 3 || !(load.count = strtoul(arguments[1], NULL, 10)))
		errx(2, "usage: manager_load NODES SECONDS");
	load.nodes = calloc(load.count, sizeof *load.nodes);
	load.epoll = epoll_create1(EPOLL_CLOEXEC);
	if (!load.nodes || load.epoll < 0)
		err(1, "cannot start");
	start_manager();
	printf("registration_s %.3f\n", register_all(0));
	kill_manager();
	start_manager();

	double empty = manager_memory_kib();

	printf("reregistration_s %.3f\n", register_all(FABRIC_REPLAY));
	printf("load_percent %.1f\n", hold(strtoul(arguments[2], NULL, 10)));
	printf("memory_kib %.2f\n", (manager_memory_kib() - empty) / (double)load.count);
	printf("nodes %zu\n", load.registered);
	kill_manager();
	return 0;
}
