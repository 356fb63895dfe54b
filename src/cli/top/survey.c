/* Collects the answers of all processes at once, and compares them with the last. */
#include "base/clock.h"
#include "base/fd.h"
#include "cli/common/output.h"
#include "cli/top/top.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

/* A survey ends when all have been silent for the first, or after the second. */
enum { SILENCE_MS = 1000, LONGEST_SECONDS = 10 };
enum { MOST_LANES = 1 << 20 };

void *top_grow(void *array, size_t count, size_t item_size)
{
	/* Its room is the next power of two. */
	if (count & (count - 1))
		return array;
	array = reallocarray(array, MAX(2 * count, 1), item_size);
	if (!array)
		exit(complain(EXIT_FAILURE, "out of memory"));
	return array;
}

static void drop_trunks(struct top_process *process)
{
	while (process->trunk_count)
		free(process->trunks[--process->trunk_count].lanes);
}

static void hang_up(struct top_process *process, enum reach reach)
{
	fd_close(process->fd);
	process->fd = -1;
	process->reach = reach;
	process->answered_at = clock_now();
	if (reach == REACH_ANSWERED)
		return;
	process->qp_count = 0;
	drop_trunks(process);
}

/* False if it cannot follow what has come. Rising numbers also bound how much can. */
static bool add_qp(struct top_process *process, const struct monitor_qp *qp)
{
	if (qp->number > ROI_QP_NUMBER_MULTICAST ||
	    (process->qp_count && qp->number <= process->qps[process->qp_count - 1].now.number))
		return false;
	process->qps = top_grow(process->qps, process->qp_count, sizeof(*process->qps));
	process->qps[process->qp_count++] = (struct top_qp){.now = *qp};
	return true;
}

static int take_summary(struct top_process *process)
{
	struct monitor_summary summary;
	int error = monitor_take_summary(process->fd, &summary);

	process->has_summary = !error;
	if (error)
		return error;
	memcpy(process->host, summary.host, sizeof(process->host));
	monitor_ask_for_pages(process->fd);
	return 0;
}

static int take_page(struct top_process *process)
{
	struct monitor_page page;
	int error = monitor_take_page(process->fd, &page);

	for (uint32_t i = 0; !error && i < page.count; i++)
		error = add_qp(process, &page.qps[i]) ? 0 : EPROTO;
	process->has_all_qps = !error && page.count < MONITOR_PAGE_QPS;
	return error;
}

static bool add_lane(struct top_process *process, const struct monitor_lane *lane)
{
	if (process->lane_count++ == MOST_LANES)
		return false;
	if (lane->starts_trunk || !process->trunk_count) {
		process->trunks =
			top_grow(process->trunks, process->trunk_count, sizeof(*process->trunks));
		process->trunks[process->trunk_count++] = (struct top_trunk){0};
	}

	struct top_trunk *trunk = &process->trunks[process->trunk_count - 1];

	trunk->lanes = top_grow(trunk->lanes, trunk->lane_count, sizeof(*lane));
	trunk->lanes[trunk->lane_count++] = *lane;
	return true;
}

static int take_lanes(struct top_process *process)
{
	struct monitor_lanes page;
	int error = monitor_take_lanes(process->fd, &page);

	for (uint32_t i = 0; !error && i < page.count; i++)
		error = add_lane(process, &page.lanes[i]) ? 0 : EPROTO;
	if (!error && page.count < MONITOR_PAGE_LANES)
		hang_up(process, REACH_ANSWERED);
	return error;
}

static void take_message(struct top_process *process)
{
	int error = process->has_all_qps   ? take_lanes(process)
		    : process->has_summary ? take_page(process)
					   : take_summary(process);

	if (error && error != EAGAIN)
		hang_up(process, error == EPROTO ? REACH_OTHER_VERSION : REACH_SILENT);
}

/* False when there is nothing more to wait for. */
static bool take_pages(struct survey *survey, struct pollfd *watches)
{
	bool awaited = false;

	for (size_t i = 0; i < survey->count; i++) {
		watches[i] = (struct pollfd){.fd = survey->processes[i].fd, .events = POLLIN};
		awaited |= watches[i].fd >= 0;
	}
	if (!awaited || poll(watches, survey->count, SILENCE_MS) == 0)
		return false;
	for (size_t i = 0; i < survey->count; i++)
		if (watches[i].revents)
			take_message(&survey->processes[i]);
	return true;
}

static void collect(struct survey *survey)
{
	struct pollfd *watches = top_grow(NULL, 0, (survey->count + 1) * sizeof(*watches));
	uint64_t deadline = clock_now() + LONGEST_SECONDS * SECOND;
	size_t kept = 0;

	while (take_pages(survey, watches) && clock_now() < deadline)
		;
	free(watches);
	for (size_t i = 0; i < survey->count; i++) {
		struct top_process *process = &survey->processes[i];

		if (process->fd >= 0)
			hang_up(process, REACH_SILENT);
		if (process->reach != REACH_GONE)
			survey->processes[kept++] = *process;
	}
	survey->count = kept;
}

/* A count falls when its number has passed to a new queue pair. */
static double rate(uint64_t now, uint64_t before, double seconds)
{
	return now > before ? (double)(now - before) / seconds : 0;
}

static void compare_qp(struct top_qp *qp, const struct monitor_qp *earlier, double seconds)
{
	const roi_qp_report *now = &qp->now.report, *before = &earlier->report;

	qp->sent_rate = rate(now->bytes_sent, before->bytes_sent, seconds);
	qp->received_rate = rate(now->bytes_received, before->bytes_received, seconds);
	qp->message_rate = rate(now->messages_sent + now->messages_received,
				before->messages_sent + before->messages_received, seconds);
	qp->stuck =
		qp->now.progress == earlier->progress && now->state != ROI_QP_ERROR &&
		((now->waiting && before->waiting) || (qp->now.unsignalled && earlier->unsignalled));
}

static void compare_process(struct top_process *process, const struct top_process *before)
{
	double seconds = (double)(process->answered_at - before->answered_at) / SECOND;
	size_t at = 0;

	for (size_t i = 0; i < process->qp_count; i++) {
		struct top_qp *qp = &process->qps[i];

		while (at < before->qp_count && before->qps[at].now.number < qp->now.number)
			at++;
		if (at < before->qp_count && before->qps[at].now.number == qp->now.number)
			compare_qp(qp, &before->qps[at].now, seconds);
	}
}

void survey_renew(struct survey *survey)
{
	struct survey before = *survey;

	*survey = (struct survey){0};
	survey_find(survey);
	collect(survey);
	for (size_t i = 0; i < survey->count; i++)
		for (size_t j = 0; j < before.count; j++)
			if (survey->processes[i].pid == before.processes[j].pid)
				compare_process(&survey->processes[i], &before.processes[j]);
	survey_free(&before);
}

void survey_free(struct survey *survey)
{
	for (size_t i = 0; i < survey->count; i++) {
		drop_trunks(&survey->processes[i]);
		free(survey->processes[i].trunks);
		free(survey->processes[i].qps);
	}
	free(survey->processes);
}
