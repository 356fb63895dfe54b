/* Names for what a process reports, and what it means. */
#include "base/util.h"
#include "cli/top/top.h"

#include <stdio.h>

#define NAME_IN(names, index) ((size_t)(index) < COUNT_OF(names) ? (names)[index] : "?")

const char *top_type_name(const struct monitor_qp *qp)
{
	static const char *const names[] = {"RC", "UC", "UD", "XRC", "XRC", "DDP"};

	return NAME_IN(names, qp->type);
}

const char *top_state_name(const struct monitor_qp *qp)
{
	static const char *const names[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERROR"};

	return NAME_IN(names, qp->report.state);
}

const char *top_wait_name(const struct monitor_qp *qp)
{
	static const char *const names[] = {
		NULL,	    "connection", "peer-receive", "local-receive", "acknowledgement",
		"response", "link",	  "state"};

	return !qp->report.waiting && qp->unsignalled ? "signalled-request"
						      : NAME_IN(names, qp->report.waiting);
}

const char *top_reach_name(enum reach reach)
{
	static const char *const names[] = {"answering", "silent", "stopped", "other-namespace",
					    "other-version"};

	return NAME_IN(names, reach);
}

static const char *awaited_by_sends(const roi_qp_report *report)
{
	switch (report->waiting) {
	case ROI_WAIT_CONNECTION:
		return "a connection: the peer is unreachable or not yet in RTR";
	case ROI_WAIT_PEER_RECEIVE:
		return "the peer to post a receive";
	case ROI_WAIT_ACKNOWLEDGEMENT:
		return "the peer to acknowledge";
	case ROI_WAIT_RESPONSE:
		return "the peer to answer a Read or atomic";
	case ROI_WAIT_STATE:
		return "this program to move the queue pair to RTS";
	default:
		return "the peer to take more bytes";
	}
}

static void explain_wait(const roi_qp_report *report, char text[TOP_TEXT_SIZE])
{
	uint32_t count = report->sends_pending;

	if (report->waiting == ROI_WAIT_LOCAL_RECEIVE)
		snprintf(text, TOP_TEXT_SIZE,
			 "the peer's Send waits for this program to post a receive");
	else if (report->waiting == ROI_WAIT_STATE && report->state < ROI_QP_RTR)
		snprintf(text, TOP_TEXT_SIZE,
			 "the peer waits for this program to move the queue pair to RTR");
	else if (!count)
		snprintf(text, TOP_TEXT_SIZE, "output waits for %s", awaited_by_sends(report));
	else
		snprintf(text, TOP_TEXT_SIZE, "%u request%s wait%s for %s%s%s%s", count, PLURAL(count),
			 count == 1 ? "s" : "", awaited_by_sends(report), *report->cause ? " (" : "",
			 report->cause, *report->cause ? ")" : "");
}

static void explain_rest(const struct top_qp *qp, char text[TOP_TEXT_SIZE])
{
	const roi_qp_report *report = &qp->now.report;
	const char *doing = report->state < ROI_QP_RTR			    ? "not connected yet"
			    : qp->message_rate > 0 || qp->received_rate > 0 ? "busy"
									    : "idle";
	uint32_t receives = report->receives_posted + qp->now.shared_receives;

	snprintf(text, TOP_TEXT_SIZE, "%s, with %u %sreceive%s posted and %u completion%s to poll%s%s",
		 doing, receives, qp->now.shares_receives ? "shared " : "", PLURAL(receives),
		 qp->now.completions, PLURAL(qp->now.completions), *report->cause ? "; " : "",
		 report->cause);
}

void top_explain_qp(const struct top_qp *qp, char text[TOP_TEXT_SIZE])
{
	const roi_qp_report *report = &qp->now.report;

	if (report->state == ROI_QP_ERROR || report->state == ROI_QP_SEND_ERROR)
		snprintf(text, TOP_TEXT_SIZE, "%s",
			 *report->cause ? report->cause
					: "disconnected, or put in error by the program");
	else if (report->waiting)
		explain_wait(report, text);
	else if (qp->now.unsignalled)
		snprintf(text, TOP_TEXT_SIZE,
			 "the send queue is full of %u unsignalled request%s, which only a signalled "
			 "one "
			 "can free",
			 qp->now.unsignalled, PLURAL(qp->now.unsignalled));
	else
		explain_rest(qp, text);
}

void top_explain_process(const struct top_process *process, char text[TOP_TEXT_SIZE])
{
	static const char *const phrases[] = {
		[REACH_ANSWERED] = "has no queue pair",
		[REACH_SILENT] = "not answering",
		[REACH_STOPPED] = "not answering: stopped by a signal or a debugger",
		[REACH_OTHER_NAMESPACE] = "in another network namespace: run roi top there",
		[REACH_OTHER_VERSION] = "runs another version of roi: use its roi top",
	};

	snprintf(text, TOP_TEXT_SIZE, "%s", NAME_IN(phrases, process->reach));
}

const char *top_lane_state_name(enum monitor_lane_state state)
{
	static const char *const names[] = {[MONITOR_JOINING] = "joining",
					    [MONITOR_UP] = "up",
					    [MONITOR_LOST] = "lost",
					    [MONITOR_ENDED] = "ended"};

	return names[state];
}

const char *top_trunk_link(const struct top_trunk *trunk)
{
	return trunk->lanes->in_memory ? "shm" : "tcp";
}

size_t top_lanes_in(const struct top_trunk *trunk, enum monitor_lane_state state)
{
	size_t count = 0;

	for (size_t i = 0; i < trunk->lane_count; i++)
		count += trunk->lanes[i].state == state;
	return count;
}

size_t top_channels_of(const struct top_trunk *trunk)
{
	size_t count = 0;

	for (size_t i = 0; i < trunk->lane_count; i++)
		count += trunk->lanes[i].channels;
	return count;
}

void top_explain_trunk(const struct top_trunk *trunk, char text[TOP_TEXT_SIZE])
{
	size_t channels = top_channels_of(trunk);
	int length = snprintf(text, TOP_TEXT_SIZE, "%s trunk to %s: %zu channel%s",
			      top_trunk_link(trunk), trunk->lanes->peer, channels, PLURAL(channels));

	for (enum monitor_lane_state state = 0; state < MONITOR_LANE_STATES; state++) {
		size_t count = top_lanes_in(trunk, state);

		if (count)
			length += snprintf(text + length, (size_t)(TOP_TEXT_SIZE - length),
					   ", %zu lane%s %s", count, PLURAL(count),
					   top_lane_state_name(state));
	}
}
