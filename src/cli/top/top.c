/* `roi top`: its options, and its output as plain text or JSON. */
#include "cli/top/top.h"

#include "cli/common/command.h"
#include "cli/common/output.h"

#include <poll.h>
#include <stdio.h>
#include <sys/ioctl.h>

enum { ONCE_INTERVAL_MS = 500 };

static const char *once, *as_json;

static json_t *count_json(uint64_t count)
{
	return json_integer((json_int_t)MIN(count, INT64_MAX));
}

static json_t *qp_json(const struct top_qp *qp)
{
	const roi_qp_report *report = &qp->now.report;
	char words[TOP_TEXT_SIZE];

	top_explain_qp(qp, words);
	return json_pack(
		"{so ss ss so so so sb ss? so so so so so so so so so so so sf sf sf}", "number",
		count_json(qp->now.number), "type", top_type_name(&qp->now), "state",
		top_state_name(&qp->now), "link", json_optional(report->link), "peer",
		json_optional(report->peer), "peer_number",
		qp->now.peer_number ? count_json(qp->now.peer_number) : json_null(), "stuck", qp->stuck,
		"waiting_for", top_wait_name(&qp->now), "explanation", json_text(words),
		"sends_pending", count_json(report->sends_pending), "receives_posted",
		count_json(report->receives_posted), "shared_receives_posted",
		qp->now.shares_receives ? count_json(qp->now.shared_receives) : json_null(),
		"completions_waiting", count_json(qp->now.completions), "messages_sent",
		count_json(report->messages_sent), "messages_received",
		count_json(report->messages_received), "bytes_sent", count_json(report->bytes_sent),
		"bytes_received", count_json(report->bytes_received), "errors",
		count_json(report->errors), "dropped", count_json(report->dropped),
		"bytes_sent_per_second", qp->sent_rate, "bytes_received_per_second", qp->received_rate,
		"messages_per_second", qp->message_rate);
}

static json_t *trunk_json(const struct top_trunk *trunk)
{
	json_t *lanes = json_array();

	for (size_t i = 0; i < trunk->lane_count; i++)
		json_array_append_new(
			lanes, json_pack("{ss so}", "state", top_lane_state_name(trunk->lanes[i].state),
					 "channels", count_json(trunk->lanes[i].channels)));
	return json_pack("{ss so so so so}", "link", top_trunk_link(trunk), "local",
			 json_text(trunk->lanes->local), "peer", json_text(trunk->lanes->peer),
			 "channels", count_json(top_channels_of(trunk)), "lanes", lanes);
}

static json_t *survey_json(const struct survey *survey)
{
	json_t *list = json_array();

	for (size_t i = 0; i < survey->count; i++) {
		const struct top_process *process = &survey->processes[i];
		json_t *qps = json_array(), *trunks = json_array();

		for (size_t j = 0; j < process->qp_count; j++)
			json_array_append_new(qps, qp_json(&process->qps[j]));
		for (size_t j = 0; j < process->trunk_count; j++)
			json_array_append_new(trunks, trunk_json(&process->trunks[j]));
		json_array_append_new(list, json_pack("{si so ss so so so}", "pid", process->pid,
						      "program", json_text(process->name), "status",
						      top_reach_name(process->reach), "queue_pairs",
						      qps, "host", json_optional(process->host),
						      "trunks", trunks));
	}
	return list;
}

static int print_table(const struct survey *survey)
{
	struct winsize window = {.ws_col = UINT16_MAX};
	char text[TOP_TEXT_SIZE];

	/* In a pipe nothing need be cut short. */
	ioctl(STDOUT_FILENO, TIOCGWINSZ, &window);

	struct top_table table = top_table_make(survey, window.ws_col);

	printf("%s\n%s\n", table.summary, table.heading);
	for (size_t i = 0; i < table.count; i++) {
		top_row_text(&table, &table.rows[i], text);
		puts(text);
	}
	free(table.rows);
	return EXIT_SUCCESS;
}

static int show_once(void)
{
	struct survey survey = {0};

	survey_renew(&survey);
	if (survey.count) {
		poll(NULL, 0, ONCE_INTERVAL_MS);
		survey_renew(&survey);
	}

	if (top_wanted && !survey.count) {
		survey_free(&survey);
		return complain(
			EXIT_FAILURE,
			"no process of yours with the pid or name \"%s\" has opened roi's device",
			top_wanted);
	}

	int status = as_json ? print_json(survey_json(&survey)) : print_table(&survey);

	survey_free(&survey);
	return status;
}

static int top(char **operands)
{
	(void)operands;
	if (access("/proc/self/net/unix", R_OK))
		return complain(EXIT_FAILURE, "cannot find processes without /proc; mount it");
	if (once || as_json || !isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO))
		return show_once();
#ifdef ROI_WITHOUT_NCURSES
	caution("this roi lacks the live table; build it again with ncurses installed");
	return show_once();
#else
	return top_show_live();
#endif
}

const struct command top_command = {
	.name = "top",
	.synopsis = "[--once] [--json] [PID|NAME]",
	.summary = "Watch your programs' queue pairs, and see why one is stuck",
	.description =
		"Shows the queue pairs and trunks of each of your processes that has opened roi's "
		"device. "
		"With a pid or a program's name, it shows only those. The programs need no setting. "
		"One that has waited without progress between two "
		"looks is stuck: it comes first, with what it waits for. OUT/s and IN/s are bytes.",
	.examples = "  roi top\n"
		    "  roi top ib_send_bw\n"
		    "  roi top --once --json 4242\n",
	.flags =
		(const struct flag[]){
			{"once", NULL, "Look twice, half a second apart, print the table and leave.",
			 &once},
			{"json", NULL, "As --once, but print an array with an object for each process.",
			 &as_json},
			{0},
		},
	.settings = (const char *const[]){NULL},
	.subject = &top_wanted,
	.run = top,
};
