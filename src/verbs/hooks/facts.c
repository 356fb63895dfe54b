#include "verbs/hooks/facts.h"

#include "base/clock.h"
#include "base/cluster.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define PATIENCE (10 * SECOND)

enum { LOOK_MS = 20, ATTEMPTS = 4 };

struct census {
	const char *device;
	struct monitor_device sum;
	qp_visitor *visit; /* or NULL */
	void *context;
};

struct call {
	int fd;
	pid_t pid;
	uint64_t deadline;
};

bool facts_gather(unsigned device, struct facts *facts)
{
	*facts = (struct facts){.device = face_device(device), .index = device};
	if (!facts->device || !(facts->context = ibv_open_device(&facts->device->ibv)))
		return false;
	if (!ibv_query_device(facts->context, &facts->attr) &&
	    !ibv_query_port(facts->context, ONLY_PORT, &facts->port))
		return true;
	facts_end(facts);
	return false;
}

void facts_end(struct facts *facts)
{
	ibv_close_device(facts->context);
}

/* False if nothing more can be expected. */
static bool await(const struct call *call)
{
	char name[MONITOR_NAME_SIZE];

	while (poll(&(struct pollfd){call->fd, POLLIN, 0}, 1, LOOK_MS) <= 0)
		if (clock_now() >= call->deadline ||
		    monitor_look_at(call->pid, name) == PROCESS_STOPPED)
			return false;
	return true;
}

static void take_qps(struct census *census, const struct call *call, uint32_t device)
{
	struct monitor_page page = {.count = MONITOR_PAGE_QPS};

	monitor_ask_for_pages(call->fd);
	while (page.count == MONITOR_PAGE_QPS && clock_now() < call->deadline && await(call) &&
	       !monitor_take_page(call->fd, &page))
		for (uint32_t i = 0; i < page.count; i++)
			if (page.qps[i].device == device)
				census->visit(&page.qps[i], call->pid, census->context);
}

static void take_answer(struct census *census, const struct call *call)
{
	struct monitor_summary summary;

	if (!await(call) || monitor_take_summary(call->fd, &summary))
		return;
	for (uint32_t i = 0; i < summary.count; i++) {
		const struct monitor_device *device = &summary.devices[i];

		if (strcmp(device->name, census->device) != 0)
			continue;
		totals_add(&census->sum.totals, &device->totals);
		for (enum resource resource = 0; resource < RESOURCES; resource++)
			census->sum.resources[resource] += device->resources[resource];
		if (census->visit)
			take_qps(census, call, i);
	}
}

static void ask(const struct monitor_listener *listener, void *census)
{
	int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return;
	if (!monitor_call(fd, listener))
		take_answer(census, &(struct call){fd, monitor_peer(fd), clock_now() + PATIENCE});
	close(fd);
}

static void ask_all(struct census *census)
{
	monitor_each_listener("/proc/self/net/unix", ask, census);
}

static void add_ended(const struct ledger_entry *entry, void *context)
{
	struct census *census = context;
	char host[sizeof(entry->host)] = "";

	gethostname(host, sizeof(host));
	if (!strcmp(entry->host, host) && !strcmp(entry->device, census->device))
		totals_add(&census->sum.totals, &entry->totals);
}

static size_t ledger_length(void)
{
	struct stat status;

	return stat(CLUSTER_LEDGER, &status) ? 0 : (size_t)status.st_size / sizeof(struct ledger_entry);
}

const struct monitor_device *facts_usage(struct facts *facts)
{
	/* A process that moves to the ledger meanwhile may have been counted twice, or not at all. */
	for (int attempt = 1; !facts->has_usage; attempt++) {
		struct census census = {.device = facts->device->attr.name};
		size_t ended = ledger_each(add_ended, &census);

		ask_all(&census);
		facts->usage = census.sum;
		facts->has_usage = ended == ledger_length() || attempt == ATTEMPTS;
	}
	return &facts->usage;
}

void facts_each_qp(const struct facts *facts, qp_visitor *visit, void *context)
{
	ask_all(&(struct census){
		.device = facts->device->attr.name, .visit = visit, .context = context});
}
