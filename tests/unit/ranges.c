/* The set of address ranges, against a plain array. */
#include "base/guest/ranges.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#include "seeded.h"

enum { RANGES = 700, SPACE = 5000, STEPS = 20000 };

static void finds_exactly_what_overlaps_in_order(void **state)
{
	static struct range all[RANGES];
	static struct ranges set;
	uint64_t seed = 1;

	(void)state;
	ranges_init(&set);
	ranges_lock(&set);
	for (int step = 0; step < STEPS; step++) {
		struct range *range = &all[draw(&seed) % RANGES];
		uintptr_t start = draw(&seed) % SPACE,
			  end = start + 1 + draw(&seed) % (step % 9 ? 9 : SPACE);
		struct range_cursor cursor = {0};
		size_t left = 0;

		ranges_remove(&set, range);
		if (draw(&seed) % 4) {
			*range = (struct range){.start = start, .end = end};
			ranges_add(&set, range);
		}
		if (step % 1000 < 500)
			continue;
		for (size_t i = 0; i < RANGES; i++)
			left += all[i].place && all[i].start < end && all[i].end > start;
		for (; (range = ranges_find(&set, cursor, start, end)); left--) {
			assert_true(range->start < end && range->end > start &&
				    range->start >= cursor.start);
			cursor = range_cursor_after(range);
		}
		assert_int_equal(left, 0);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {cmocka_unit_test(finds_exactly_what_overlaps_in_order)};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
