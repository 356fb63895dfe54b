/* The table's rows, their order and their text. */
#include "base/log.h"
#include "cli/top/top.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NARROWEST = 80, WIDEST = 120, NOTE_INDENT = 8, CELL_SIZE = 16, FEW_QPS = 8 };
enum { NAME_WIDTH = 9, LONGEST_NAME = 15, PEER_WIDTH = 15, LONGEST_HOST = 7 };

enum rank {
	RANK_STUCK,
	RANK_UNANSWERED,
	RANK_LOST_TRUNK,
	RANK_FAILED,
	RANK_ORDINARY,
	RANK_EMPTY,
	RANK_TRUNK,
	RANKS
};

struct cell {
	char text[CELL_SIZE];
};

static enum rank rank_of(const struct top_row *row)
{
	if (row->trunk)
		return top_lanes_in(row->trunk, MONITOR_LOST) ? RANK_LOST_TRUNK : RANK_TRUNK;
	if (!row->qp)
		return row->process->reach == REACH_SILENT || row->process->reach == REACH_STOPPED
			       ? RANK_UNANSWERED
			       : RANK_EMPTY;
	if (row->qp->stuck)
		return RANK_STUCK;
	return row->qp->now.report.state >= ROI_QP_SEND_ERROR ? RANK_FAILED : RANK_ORDINARY;
}

bool top_row_is_alarming(const struct top_row *row)
{
	return rank_of(row) < RANK_ORDINARY;
}

static double traffic_of(const struct top_row *row)
{
	return row->qp ? row->qp->sent_rate + row->qp->received_rate + row->qp->message_rate : 0;
}

static int compare_rows(const void *first, const void *second)
{
	const struct top_row *a = first, *b = second;

	if (rank_of(a) != rank_of(b))
		return rank_of(a) < rank_of(b) ? -1 : 1;
	if (traffic_of(a) != traffic_of(b))
		return traffic_of(a) > traffic_of(b) ? -1 : 1;
	if (a->process != b->process)
		return a->process->pid - b->process->pid;
	if (a->trunk != b->trunk)
		return a->trunk > b->trunk ? 1 : -1;
	return (a->qp > b->qp) - (a->qp < b->qp);
}

/* Copies text as printable ASCII, so that a byte is a column. */
static void make_plain(char plain[TOP_TEXT_SIZE], const char *text)
{
	log_escape(plain, TOP_TEXT_SIZE, text);
	for (char *at = plain; *at; at++)
		if (*at < ' ' || *at > '~')
			*at = '?';
}

static void note_text(const struct top_qp *qp, char plain[TOP_TEXT_SIZE])
{
	char words[TOP_TEXT_SIZE], note[TOP_TEXT_SIZE + CELL_SIZE];

	top_explain_qp(qp, words);
	snprintf(note, sizeof(note), "%s%s", qp->stuck ? "stuck: " : "", words);
	make_plain(plain, note);
}

/* How much of a note goes on one line. */
static size_t fitting(const struct top_table *table, const char *text)
{
	size_t room = (size_t)(table->width - NOTE_INDENT), length = strlen(text);
	const char *space = length > room ? memrchr(text, ' ', room + 1) : NULL;

	return space ? (size_t)(space - text) : MIN(length, room);
}

static void add_row(struct top_table *table, struct top_row row)
{
	table->rows = top_grow(table->rows, table->count, sizeof(row));
	table->rows[table->count++] = row;
}

static void add_note(struct top_table *table, struct top_row row)
{
	char note[TOP_TEXT_SIZE];

	note_text(row.qp, note);
	row.is_note = true;
	while (note[row.note_offset]) {
		add_row(table, row);
		row.note_offset += fitting(table, note + row.note_offset);
		row.note_offset += note[row.note_offset] == ' ';
	}
}

static struct top_table sorted_rows(const struct survey *survey)
{
	struct top_table list = {0};

	for (size_t i = 0; i < survey->count; i++) {
		const struct top_process *process = &survey->processes[i];

		if (!process->qp_count)
			add_row(&list, (struct top_row){.process = process});
		for (size_t j = 0; j < process->qp_count; j++)
			add_row(&list, (struct top_row){.process = process, .qp = &process->qps[j]});
		for (size_t j = 0; j < process->trunk_count; j++)
			add_row(&list,
				(struct top_row){.process = process, .trunk = &process->trunks[j]});
	}
	if (list.count)
		qsort(list.rows, list.count, sizeof(*list.rows), compare_rows);
	return list;
}

static int name_width(const struct top_table *table)
{
	return MIN(NAME_WIDTH + table->width - NARROWEST, LONGEST_NAME) - !!table->host_width * 2;
}

static int host_width(const struct survey *survey)
{
	const char *first = NULL;
	size_t longest = strlen("HOST");
	bool are_several = false;

	for (size_t i = 0; i < survey->count; i++) {
		const char *host = survey->processes[i].host;

		first = first || !*host ? first : host;
		are_several |= *host && strcmp(host, first) != 0;
		longest = MAX(longest, strlen(host));
	}
	return are_several ? (int)MIN(longest, LONGEST_HOST) + 1 : 0;
}

static void put_host_first(const struct top_table *table, const char *host, char text[TOP_TEXT_SIZE])
{
	char plain[TOP_TEXT_SIZE], rest[TOP_TEXT_SIZE];

	if (!table->host_width)
		return;
	make_plain(plain, *host ? host : "-");
	memcpy(rest, text, sizeof(rest));
	snprintf(text, TOP_TEXT_SIZE, "%-*.*s%.*s", table->host_width, table->host_width - 1, plain,
		 2 * WIDEST, rest);
}

static void join_cells(const struct top_table *table, const char *const cells[11],
		       char text[TOP_TEXT_SIZE])
{
	int name = name_width(table),
	    peer = PEER_WIDTH + table->width - NARROWEST - (name - NAME_WIDTH) - table->host_width;

	snprintf(text, TOP_TEXT_SIZE, "%7s %-*.*s %-6s %-4s %-5s %-4.4s %-*.*s %5s %5s %5s %4s",
		 cells[0], name, name, cells[1], cells[2], cells[3], cells[4], cells[5], peer, peer,
		 cells[6], cells[7], cells[8], cells[9], cells[10]);
}

static void summarise(struct top_table *table, const struct survey *survey, const size_t ranked[RANKS])
{
	size_t qps = ranked[RANK_STUCK] + ranked[RANK_FAILED] + ranked[RANK_ORDINARY];

	snprintf(table->summary, sizeof(table->summary),
		 "%zu process%s, %zu not answering; %zu queue pair%s, %zu stuck, %zu in error",
		 survey->count, survey->count == 1 ? "" : "es", ranked[RANK_UNANSWERED], qps,
		 PLURAL(qps), ranked[RANK_STUCK], ranked[RANK_FAILED]);
}

struct top_table top_table_make(const struct survey *survey, int width)
{
	static const char *const titles[] = {"PID",  "PROGRAM", "QP",	"TYPE",	 "STATE", "LINK",
					     "PEER", "OUT/s",	"IN/s", "MSG/s", "ERR"};
	struct top_table table = {.width = MIN(MAX(width, NARROWEST), WIDEST),
				  .host_width = host_width(survey)};
	struct top_table list = sorted_rows(survey);
	size_t ranked[RANKS] = {0};

	for (size_t i = 0; i < list.count; i++) {
		const struct top_row *row = &list.rows[i];
		/* Two ends that each wait to receive are hung too, and look just like idle ones. */
		bool idle_among_few = traffic_of(row) == 0 && row->process->qp_count <= FEW_QPS;

		ranked[rank_of(row)]++;
		add_row(&table, *row);
		if (row->qp && (top_row_is_alarming(row) || idle_among_few))
			add_note(&table, *row);
	}
	free(list.rows);
	summarise(&table, survey, ranked);
	join_cells(&table, titles, table.heading);
	put_host_first(&table, "HOST", table.heading);
	return table;
}

/* At most four characters: 0, 950, 1.2k, 34M. */
static struct cell scaled(double value)
{
	const char *unit = " kMGTPE";
	struct cell cell;

	for (; value >= 999.5 && unit[1]; unit++)
		value /= 1000;
	snprintf(cell.text, sizeof(cell.text), "%.*f%.*s", *unit != ' ' && value < 9.95, value,
		 *unit != ' ', unit);
	return cell;
}

static void qp_text(const struct top_table *table, const struct top_row *row, const char *name,
		    char text[TOP_TEXT_SIZE])
{
	const struct monitor_qp *qp = &row->qp->now;
	char pid[CELL_SIZE], number[CELL_SIZE], link[TOP_TEXT_SIZE], peer[TOP_TEXT_SIZE];

	snprintf(pid, sizeof(pid), "%d", row->process->pid);
	snprintf(number, sizeof(number), "%06x", qp->number);
	make_plain(link, *qp->report.link ? qp->report.link : "-");
	make_plain(peer, *qp->report.peer ? qp->report.peer : "-");
	join_cells(table,
		   (const char *[]){
			   pid, name, number, top_type_name(qp), top_state_name(qp), link, peer,
			   scaled(row->qp->sent_rate).text, scaled(row->qp->received_rate).text,
			   scaled(row->qp->message_rate).text, scaled((double)qp->report.errors).text},
		   text);
}

void top_row_text(const struct top_table *table, const struct top_row *row, char text[TOP_TEXT_SIZE])
{
	char name[TOP_TEXT_SIZE], words[TOP_TEXT_SIZE];

	make_plain(name, row->process->name);
	if (row->is_note) {
		note_text(row->qp, words);
		snprintf(text, TOP_TEXT_SIZE, "%*s%.*s", NOTE_INDENT, "",
			 (int)fitting(table, words + row->note_offset), words + row->note_offset);
	} else if (row->qp) {
		qp_text(table, row, name, text);
	} else {
		char plain[TOP_TEXT_SIZE];

		if (row->trunk)
			top_explain_trunk(row->trunk, words);
		else
			top_explain_process(row->process, words);
		make_plain(plain, words);
		snprintf(text, TOP_TEXT_SIZE, "%7d %-*.*s %.*s", row->process->pid, name_width(table),
			 name_width(table), name, WIDEST, plain);
	}
	if (!row->is_note)
		put_host_first(table, row->process->host, text);
}
