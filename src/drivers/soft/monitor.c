#include "drivers/soft/monitor.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/netns.h"
#include "base/random.h"
#include "drivers/soft/connect/qp_number.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/port.h"
#include "drivers/soft/operations.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/report.h"
#include "drivers/soft/trunk/trunks.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#define READER_PATIENCE (10 * SECOND)
#define ACCEPT_PAUSE (100 * MILLISECOND)

enum { MAX_READERS = 8, BACKLOG = 64 };

/* Once it has asked, it is sent a page in each run. One that finds no room is made again later, so
 * nothing is kept. */
struct reader {
	struct actor actor;
	struct list node;
	int fd;
	uint32_t next_number, next_lane;
	bool has_all_qps;
	uint64_t deadline;
};

static struct actor listener;
static int listener_fd;
static resource_counter *count_resources;

/* The control thread's alone. */
static struct list readers;
static unsigned reader_count;

static uint32_t progress_of(const struct qp *qp)
{
	if (qp_lacks_receive(qp))
		return qp->in.executed;
	return qp->sq.completed + qp->out.offset + qp->out.response_offset + qp->in.response_length;
}

static uint32_t completions_in(const struct cq *cq)
{
	if (!cq)
		return 0;

	uint32_t head = atomic_load(&cq->head), count = atomic_load(&cq->tail) - head;

	/* Without its locks, a purge may come between the two. */
	return count <= INT32_MAX ? count : 0;
}

static void name_host(char *text, size_t size, union address address)
{
	address_set_port(&address, 0);
	snprintf(text, size, "%.*s", (int)size - 1, address_text(&address).text);
}

static void describe_peer(const struct qp *qp, struct monitor_qp *entry)
{
	const struct link *link = qp->progress.link;
	bool is_out_of_band = qp->connection.by == CONNECTED_OUT_OF_BAND &&
			      qp->attr.type != ROI_QP_UD && qp->state >= ROI_QP_RTR;
	roi_qp_report *report = &entry->report;

	if (is_out_of_band)
		entry->peer_number = qp->params.peer_qp_number;
	if (link || entry->peer_number) {
		union address peer = link ? link->peer : address_from_gid(&qp->params.route.gid, 0);

		name_host(report->peer, sizeof report->peer, peer);
	}
	if (!link && !report->cause[0])
		snprintf(report->cause, sizeof report->cause, "%s", qp_trouble(qp));
}

static uint32_t receives_in(struct srq *srq)
{
	lock_take(&srq->lock);

	uint32_t count = ring_count(&srq->receives);

	lock_release(&srq->lock);
	return count;
}

static void describe_shared_receives(const struct qp *qp, struct monitor_qp *entry)
{
	entry->shares_receives = qp_xrcd(qp) || qp->srq;
	if (!qp_xrcd(qp)) {
		entry->shared_receives = qp->srq ? receives_in(qp->srq) : 0;
		return;
	}
	lock_take(&qp_xrcd(qp)->lock);
	LIST_EACH(node, &qp_xrcd(qp)->srqs)
		entry->shared_receives += receives_in(CONTAINER_OF(node, struct srq, in_xrcd));
	lock_release(&qp_xrcd(qp)->lock);
}

static void describe(struct qp *qp, struct monitor_qp *entry)
{
	const struct ring *sends = &qp->sq.ring;

	*entry = (struct monitor_qp){.device = nic_index(qp->nic), .number = qp->number};
	qp_describe(qp, &entry->report);
	qp_lock(qp);
	entry->type = qp->attr.type;
	entry->send_psn = qp->params.send_psn;
	entry->receive_psn = qp->params.receive_psn;
	entry->progress = progress_of(qp);
	if (ring_is_full(sends) && qp->sq.completed == sends->end)
		entry->unsignalled = ring_count(sends);
	entry->completions = completions_in(qp->send_cq);
	if (qp->receive_cq != qp->send_cq)
		entry->completions += completions_in(qp->receive_cq);
	describe_shared_receives(qp, entry);
	describe_peer(qp, entry);
	qp_unlock(qp);
}

/* Returns the number at which the next page starts. */
static uint32_t fill_page(struct monitor_page *page, uint32_t number)
{
	struct qp *qp;

	page->version = MONITOR_VERSION;
	page->count = 0;
	control_lock();
	while (page->count < MONITOR_PAGE_QPS && (qp = qpn_first_from(number))) {
		describe(qp, &page->qps[page->count++]);
		number = qp->number + 1;
	}
	control_unlock();
	return number;
}

static void describe_lane(const struct lane *lane, struct monitor_lane *entry)
{
	static const uint32_t states[] = {[LANE_JOINING] = MONITOR_JOINING,
					  [LANE_UP] = MONITOR_UP,
					  [LANE_LOST] = MONITOR_LOST,
					  [LANE_ENDED] = MONITOR_ENDED};

	entry->starts_trunk = &lane->in_trunk == lane->trunk->lanes.next;
	entry->in_memory = lane->is_in_memory;
	entry->state = states[lane->state];
	entry->channels = lane->channels;
	name_host(entry->local, sizeof entry->local, lane->trunk->local);
	name_host(entry->peer, sizeof entry->peer, lane->trunk->peer);
}

/* These two give false once there is no more to send. */
static bool send_lanes(struct reader *reader)
{
	struct monitor_lanes page = {.version = MONITOR_VERSION};
	uint32_t place = 0;

	control_lock();
	for (const struct trunk *trunk = NULL;
	     page.count < MONITOR_PAGE_LANES && (trunk = trunk_after(trunk));)
		LIST_EACH(node, &trunk->lanes)
			if (place++ >= reader->next_lane && page.count < MONITOR_PAGE_LANES)
				describe_lane(CONTAINER_OF(node, struct lane, in_trunk),
					      &page.lanes[page.count++]);
	control_unlock();
	if (send(reader->fd, &page, sizeof page, MSG_NOSIGNAL) < 0)
		return errno == EAGAIN;
	reader->next_lane += page.count;
	return page.count == MONITOR_PAGE_LANES;
}

static bool send_page(struct reader *reader)
{
	if (reader->has_all_qps)
		return send_lanes(reader);

	struct monitor_page page;
	uint32_t next_number = fill_page(&page, reader->next_number);

	if (send(reader->fd, &page, monitor_page_size(page.count), MSG_NOSIGNAL) < 0)
		return errno == EAGAIN;
	reader->next_number = next_number;
	reader->has_all_qps = page.count < MONITOR_PAGE_QPS;
	return true;
}

static void dismiss(struct reader *reader)
{
	actor_stop(&reader->actor);
	fd_close(reader->fd);
	reader->fd = -1;
	list_remove(&reader->node);
	reader_count--;
	actor_unref(&reader->actor);
}

static void serve_reader(struct actor *actor, uint32_t events)
{
	struct reader *reader = CONTAINER_OF(actor, struct reader, actor);

	if (reader->fd < 0)
		return;
	if (clock_now() >= reader->deadline || (events & (EPOLLHUP | EPOLLERR)) ||
	    (events && (actor_watch(actor, reader->fd, EPOLLOUT) || !send_page(reader))))
		dismiss(reader);
	else
		actor_wake_by(actor, reader->deadline);
}

static void free_reader(struct actor *actor)
{
	free(CONTAINER_OF(actor, struct reader, actor));
}

static bool send_summary(int fd)
{
	struct monitor_summary summary;

	memset(&summary, 0, sizeof summary);
	summary.version = MONITOR_VERSION;
	gethostname(summary.host, sizeof summary.host);
	control_lock();
	summary.count = report_unreported(summary.devices);
	control_unlock();
	for (uint32_t i = 0; i < summary.count; i++)
		count_resources(&summary.devices[i]);
	return send(fd, &summary, sizeof summary, MSG_NOSIGNAL) > 0;
}

static void admit(int fd)
{
	static const struct actor_ops reader_ops = {serve_reader, free_reader};
	struct reader *reader =
		monitor_peer_is_own_user(fd) && send_summary(fd) ? calloc(1, sizeof *reader) : NULL;

	if (!reader) {
		fd_close(fd);
		return;
	}
	if (reader_count == MAX_READERS)
		dismiss(CONTAINER_OF(readers.next, struct reader, node));
	reader->fd = fd;
	reader->deadline = clock_now() + READER_PATIENCE;
	list_append(&readers, &reader->node);
	reader_count++;
	actor_init(&reader->actor, &reader_ops, control_loop());
	actor_wake_by(&reader->actor, reader->deadline);
	if (actor_watch(&reader->actor, fd, EPOLLRDHUP))
		dismiss(reader);
}

static void take_caller(struct actor *actor, uint32_t events)
{
	int fd = FD_OWN(accept4(listener_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
	/* With no descriptor to spare the caller stays queued, and would wake the thread without end.
	 */
	bool must_pause = fd < 0 && errno != EAGAIN;

	(void)events;
	if (fd >= 0)
		admit(fd);
	control_lock();
	if (actor_watch(actor, must_pause ? -1 : listener_fd, EPOLLIN) || must_pause)
		actor_wake_by(actor, clock_now() + ACCEPT_PAUSE);
	control_unlock();
}

/* The name is random, so that it tells other users nothing and none can take it first. */
static int bind_and_listen(int fd)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	uint64_t name;

	random_fill(&name, sizeof name);

	int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1,
			      MONITOR_PREFIX "%016" PRIx64, name);
	size_t size = offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length;

	return bind(fd, (struct sockaddr *)&address, (socklen_t)size) || listen(fd, BACKLOG) ? errno
											     : 0;
}

static void open_listener(void)
{
	/* It keeps its first reference, so it is never freed. */
	static const struct actor_ops listener_ops = {.run = take_caller};
	int fd = netns_socket(0, AF_UNIX, SOCK_SEQPACKET, 0);
	int error = fd < 0 ? errno : bind_and_listen(fd);

	if (!error) {
		listener_fd = fd;
		actor_init(&listener, &listener_ops, control_loop());
		error = actor_watch(&listener, fd, EPOLLIN);
	}
	if (error) {
		log_info("roi top will not see this process: %s", strerror(error));
		fd_close(fd);
		listener_fd = -1;
	}
}

void monitor_start(resource_counter *counter)
{
	count_resources = counter;
	listener_fd = -1;
	list_init(&readers);
	reader_count = 0;
}

void monitor_listen(void)
{
	control_lock();
	if (listener_fd < 0 && control_need_loop() == ROI_OK)
		open_listener();
	control_unlock();
}
