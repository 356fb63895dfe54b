/* What the parts of `roi top` share. */
#pragma once

#include "base/monitor.h"

#include <unistd.h>

enum { TOP_TEXT_SIZE = 512 };

enum reach {
	REACH_ANSWERED,
	REACH_SILENT,
	REACH_STOPPED,
	REACH_OTHER_NAMESPACE,
	REACH_OTHER_VERSION,
	REACH_GONE,
};

struct top_qp {
	struct monitor_qp now;
	/* Since the survey before. */
	bool stuck;
	double sent_rate, received_rate, message_rate;
};

struct top_trunk {
	struct monitor_lane *lanes; /* at least one */
	size_t lane_count;
};

struct top_process {
	pid_t pid;
	char name[MONITOR_NAME_SIZE];
	char host[HOST_NAME_MAX + 1]; /* empty if it has not answered */
	bool has_summary, has_all_qps;
	enum reach reach;
	int fd; /* while its answer is awaited, or -1 */
	uint64_t answered_at;
	struct top_qp *qps; /* by rising number */
	size_t qp_count;
	struct top_trunk *trunks;
	size_t trunk_count, lane_count;
};

/* All zeros is empty. */
struct survey {
	struct top_process *processes; /* by rising pid */
	size_t count;
};

/* Makes room for item `count` of an array that only this has grown. Exits if out of memory. */
void *top_grow(void *array, size_t count, size_t item_size);

/* A pid or a program's name, which confines every survey, or NULL. */
extern const char *top_wanted;

/* Adds this user's roi processes to an empty survey, and calls those that can answer. */
void survey_find(struct survey *survey);

/* Takes a new survey in place of the last, with rates from the difference. */
void survey_renew(struct survey *survey);
void survey_free(struct survey *survey);

/* A line of the table: a queue pair, a trunk, or a process that has none to show. */
struct top_row {
	const struct top_process *process;
	const struct top_qp *qp;       /* or NULL */
	const struct top_trunk *trunk; /* or NULL */
	bool is_note;		       /* the words under the row before */
	size_t note_offset;
};

/* Those that need attention come first, and then the busiest. */
struct top_table {
	struct top_row *rows;
	size_t count;
	int width;
	int host_width; /* 0 unless there are several hosts, and then taken from the peer's */
	char summary[TOP_TEXT_SIZE], heading[TOP_TEXT_SIZE];
};

struct top_table top_table_make(const struct survey *survey, int width);
void top_row_text(const struct top_table *table, const struct top_row *row, char text[TOP_TEXT_SIZE]);
bool top_row_is_alarming(const struct top_row *row);

const char *top_type_name(const struct monitor_qp *qp);
const char *top_state_name(const struct monitor_qp *qp);
const char *top_wait_name(const struct monitor_qp *qp); /* NULL if it waits for nothing */
const char *top_reach_name(enum reach reach);
const char *top_lane_state_name(enum monitor_lane_state state);
const char *top_trunk_link(const struct top_trunk *trunk);

size_t top_lanes_in(const struct top_trunk *trunk, enum monitor_lane_state state);
size_t top_channels_of(const struct top_trunk *trunk);

/* What it is doing or waiting for, in words. */
void top_explain_qp(const struct top_qp *qp, char text[TOP_TEXT_SIZE]);
void top_explain_trunk(const struct top_trunk *trunk, char text[TOP_TEXT_SIZE]);
void top_explain_process(const struct top_process *process, char text[TOP_TEXT_SIZE]);

/* Shows surveys on the terminal until the user leaves. Returns the exit status. */
int top_show_live(void);
