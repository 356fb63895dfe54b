/* The live table. */
#include "base/clock.h"
#include "cli/common/output.h"
#include "cli/top/top.h"

#include <curses.h>
#include <stdlib.h>

enum { HEADER_LINES = 2, FOOTER_LINES = 1 };

struct view {
	struct survey survey;
	long first; /* row on the screen */
	bool paused;
};

static int page_rows(void)
{
	return MAX(LINES - HEADER_LINES - FOOTER_LINES, 1);
}

static void put_line(int line, attr_t look, const char *text)
{
	attr_set(look, 0, NULL);
	mvaddnstr(line, 0, text, COLS);
}

static void draw(struct view *view)
{
	struct top_table table = top_table_make(&view->survey, COLS);
	long count = (long)table.count;
	char text[TOP_TEXT_SIZE];

	view->first = MAX(MIN(view->first, count - page_rows()), 0);

	long end = MIN(view->first + page_rows(), count);

	erase();
	put_line(0, A_NORMAL, table.summary);
	put_line(1, A_REVERSE, table.heading);
	for (long i = view->first; i < end; i++) {
		top_row_text(&table, &table.rows[i], text);
		put_line(HEADER_LINES + (int)(i - view->first),
			 top_row_is_alarming(&table.rows[i]) ? A_BOLD : A_NORMAL, text);
	}
	if (!count)
		put_line(HEADER_LINES, A_NORMAL, "None of your processes has roi's device open.");
	snprintf(text, sizeof(text),
		 "q quit  space %s  arrows PgUp PgDn Home End scroll  %ld-%ld of %ld",
		 view->paused ? "RESUME" : "pause", MIN(view->first + 1, count), end, count);
	put_line(LINES - 1, A_DIM, text);
	refresh();
	free(table.rows);
}

static void obey(struct view *view, int key)
{
	if (key == KEY_UP || key == 'k')
		view->first--;
	else if (key == KEY_DOWN || key == 'j')
		view->first++;
	else if (key == KEY_PPAGE)
		view->first -= page_rows();
	else if (key == KEY_NPAGE)
		view->first += page_rows();
	else if (key == KEY_HOME || key == 'g')
		view->first = 0;
	else if (key == KEY_END || key == 'G')
		view->first = INT32_MAX;
	else if (key == ' ')
		view->paused = !view->paused;
}

static void follow(struct view *view)
{
	uint64_t due = 0;

	/* A terminal that has hung up gives no key, and gives it at once. */
	for (int key = ERR; key != 'q' && isatty(STDIN_FILENO); key = getch()) {
		obey(view, key);
		if (!view->paused && clock_now() >= due) {
			survey_renew(&view->survey);
			due = clock_now() + SECOND;
		}
		draw(view);

		uint64_t now = clock_now();

		timeout(view->paused ? -1 : (int)((MAX(due, now) - now) / MILLISECOND) + 1);
	}
}

int top_show_live(void)
{
	struct view view = {0};
	SCREEN *screen = newterm(NULL, stdout, stdin);

	if (!screen)
		return complain(EXIT_FAILURE, "cannot draw on this terminal; set TERM, or use --once");
	cbreak();
	noecho();
	keypad(stdscr, TRUE);
	curs_set(0);
	follow(&view);
	endwin();
	delscreen(screen);
	survey_free(&view.survey);
	return EXIT_SUCCESS;
}
