/* The log: what it escapes, and how it limits a flood. */
#include "base/log.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

static void assert_escaped(const char *text, size_t room, const char *expected)
{
	char *escaped = malloc(room);

	assert_int_equal(log_escape(escaped, room, text), strlen(expected));
	assert_string_equal(escaped, expected);
	free(escaped);
}

static void text_in_any_script_is_kept(void **state)
{
	(void)state;
	assert_escaped("a ~ µs € 𝄞", 64, "a ~ µs € 𝄞");
}

static void control_characters_and_malformed_utf8_are_escaped(void **state)
{
	(void)state;
	assert_escaped("\n\x1b\x7f", 64, "\\x0a\\x1b\\x7f");
	assert_escaped("\xc2\x9b", 64, "\\xc2\\x9b");
	assert_escaped("\xe0\x80\x9b", 64, "\\xe0\\x80\\x9b");
	assert_escaped("\xed\xa0\x80", 64, "\\xed\\xa0\\x80");
	assert_escaped("\xe2\x82", 64, "\\xe2\\x82");
}

static void a_cut_splits_no_character(void **state)
{
	(void)state;
	assert_escaped("a", 1, "");
	assert_escaped("€€€", 8, "€€");
	assert_escaped("\n\n\n", 9, "\\x0a\\x0a");
}

static void a_flood_is_limited_and_errno_is_kept(void **state)
{
	int saved = dup(STDERR_FILENO), file = memfd_create("log", 0), lines = 0;
	char first[64], text[8192] = "";

	(void)state;
	dup2(file, STDERR_FILENO);
	errno = ENOLINK;
	log_info("below the default level");
	for (int i = 0; i < 1000; i++)
		log_warn("peer %d\n", i);
	int error = errno;
	dup2(saved, STDERR_FILENO);

	assert_int_equal(error, ENOLINK);
	assert_true(pread(file, text, sizeof(text) - 1, 0) > 0);
	snprintf(first, sizeof(first), "roi[%d]: warning: peer 0\\x0a\n", getpid());
	assert_memory_equal(text, first, strlen(first));
	for (const char *at = text; *at; at++)
		lines += *at == '\n';
	assert_in_range(lines, 20, 100);
	close(file);
	close(saved);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(text_in_any_script_is_kept),
		cmocka_unit_test(control_characters_and_malformed_utf8_are_escaped),
		cmocka_unit_test(a_cut_splits_no_character),
		cmocka_unit_test(a_flood_is_limited_and_errno_is_kept),
	};

	unsetenv("ROI_LOG");
	return cmocka_run_group_tests(tests, NULL, NULL);
}
