#include "drivers/soft/device/width.h"

#include "base/util.h"

/* Less is noise. */
#define LEAST_GAIN 1.5
/* A short trial is a rough measure, and flows share a cap by chance. */
#define MARGIN 2

static void open_window(struct width *width, uint64_t now, uint64_t bytes)
{
	width->window_at = now;
	width->window_bytes = bytes;
}

static void enter(struct width *width, enum width_phase phase, unsigned wanted, uint64_t now)
{
	width->phase = phase;
	width->wanted = wanted;
	width->phase_at = now;
	width->window_at = 0;
}

/* In bytes a nanosecond, or 0 if the window is not yet long enough. */
static double rate_of(const struct width *width, uint64_t now, uint64_t bytes)
{
	uint64_t least = (uint64_t)WIDTH_WINDOW_BYTES * MAX(width->wanted, 1U);

	if (!width->window_at || now - width->window_at < WIDTH_WINDOW ||
	    bytes - width->window_bytes < least)
		return 0;
	return (double)(bytes - width->window_bytes) / (double)(now - width->window_at);
}

static void judge(struct width *width, uint64_t now, uint64_t bytes, double rate)
{
	double gain = rate / width->narrow_rate;

	if (gain >= LEAST_GAIN) {
		enter(width, WIDTH_WIDE, (unsigned)MIN(gain * MARGIN + 0.5, (double)width->wanted),
		      now);
		open_window(width, now, bytes);
		width->rest = 0;
		return;
	}
	enter(width, WIDTH_NARROW, 0, now);
	width->rest = MIN(MAX(2 * width->rest, WIDTH_FIRST_REST), WIDTH_LONGEST_REST);
	width->rests_until = now + width->rest;
}

/* The first window counts the filling of buffers too. */
static void review_narrow(struct width *width, uint64_t now, uint64_t bytes, unsigned most)
{
	double rate = rate_of(width, now, bytes);

	if (rate == 0)
		return;
	if (width->narrow_rate > 0)
		enter(width, WIDTH_ON_TRIAL, most, now);
	else
		open_window(width, now, bytes);
	width->narrow_rate = rate;
}

/* A window opens once the new strands' buffers are full too, or once it is clear that they will not be.
 */
static void review_trial(struct width *width, uint64_t now, uint64_t bytes, bool is_backlogged)
{
	double rate = rate_of(width, now, bytes);

	if (rate > 0 || now - width->phase_at >= WIDTH_LONGEST_TRIAL) {
		if (rate == 0 && width->window_at && now > width->window_at)
			rate = (double)(bytes - width->window_bytes) / (double)(now - width->window_at);
		judge(width, now, bytes, rate);
	} else if (!width->window_at &&
		   ((is_backlogged && width->has_strands) || now - width->phase_at >= WIDTH_LULL)) {
		open_window(width, now, bytes);
	}
}

void width_review(struct width *width, uint64_t now, uint64_t bytes, bool is_backlogged, unsigned most)
{
	bool has_paused = now - width->reviewed_at > WIDTH_LULL;

	width->reviewed_at = now;
	if (width->phase == WIDTH_ON_TRIAL) {
		review_trial(width, now, bytes, is_backlogged);
	} else if (width->phase == WIDTH_WIDE) {
		if (now - width->window_at < WIDTH_IDLE_TIME)
			return;
		if (bytes - width->window_bytes < WIDTH_WINDOW_BYTES)
			enter(width, WIDTH_NARROW, 0, now);
		else
			open_window(width, now, bytes);
	} else if (has_paused || !width->window_at || now < width->rests_until) {
		open_window(width, now, bytes);
		width->narrow_rate = 0;
	} else if (most > 1) {
		review_narrow(width, now, bytes, most);
	}
}

uint64_t width_deadline(const struct width *width)
{
	if (width->phase == WIDTH_ON_TRIAL)
		return width->reviewed_at + WIDTH_LULL;
	return width->phase == WIDTH_WIDE ? width->window_at + WIDTH_IDLE_TIME : 0;
}
