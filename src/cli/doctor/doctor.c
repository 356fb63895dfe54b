/* `roi doctor`: runs the checks, and prints their findings. */
#include "cli/doctor/doctor.h"

#include "base/log.h"
#include "base/settings.h"
#include "cli/bench/bench.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "cli/common/values.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { TEXT_SIZE = 2048, INDENT = 24, LINE_WIDTH = 80 };

static const char *const verdict_names[] = {"ok", "note", "warning", "failed"};

static const char *as_json, *port, *host;
static json_t *findings;
static unsigned counts[COUNT_OF(verdict_names)];

/* Prints text to the right of `lead`, and the rest of it below. */
static void print_beside(const char *lead, const char *text)
{
	char escaped[TEXT_SIZE];
	size_t length = log_escape(escaped, sizeof(escaped), text), room = LINE_WIDTH - INDENT;
	const char *space = length > room ? memrchr(escaped, ' ', room + 1) : NULL;

	printf("%-*s%.*s\n", INDENT, lead, (int)(space ? (size_t)(space - escaped) : length), escaped);
	if (space)
		print_paragraph(space + 1, INDENT);
}

void doctor_find(const char *check, enum verdict verdict, const char *advice, const char *format, ...)
{
	char text[TEXT_SIZE], lead[LINE_WIDTH];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	counts[verdict]++;
	if (as_json) {
		json_array_append_new(findings,
				      json_pack("{ss ss so so}", "check", check, "status",
						verdict_names[verdict], "detail", json_text(text),
						"advice", advice ? json_text(advice) : json_null()));
		return;
	}
	snprintf(lead, sizeof(lead), "%-8s %s", verdict_names[verdict], check);
	print_beside(lead, text);
	if (advice)
		print_beside("", advice);
	fflush(stdout);
}

const char *doctor_setting(const char *name)
{
	const struct setting *setting = setting_named(name);

	return setting ? setting_given(setting) : NULL;
}

static int conclude(void)
{
	unsigned failed = counts[VERDICT_FAILED], warnings = counts[VERDICT_WARNING];

	if (as_json)
		return print_json(findings) || failed ? EXIT_FAILURE : EXIT_SUCCESS;
	if (failed)
		printf("\n%u check%s failed.\n", failed, PLURAL(failed));
	else if (warnings)
		printf("\nroi works here, with %u warning%s.\n", warnings, PLURAL(warnings));
	else
		puts("\nroi works here.");
	return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int examine(char **operands)
{
	struct host_port server = {.port = BENCH_DEFAULT_PORT};

	(void)operands;
	if (port && !host)
		return complain(EXIT_USAGE, "--port needs a host");
	if (!read_host_port(host, port, 1, &server))
		return EXIT_USAGE;
	/* If this was inherited as ignored, children's statuses would be lost. */
	signal(SIGCHLD, SIG_DFL);
	findings = as_json ? json_array() : NULL;
	check_links();
	check_modules();
	check_stock_libraries();
	check_kernel();
	check_machine();
	check_network();
	check_manager();
	if (host)
		check_peer(server.host, server.port);
	return conclude();
}

const struct command doctor_command = {
	.name = "doctor",
	.synopsis = "[--json] [--port N] [SETTINGS] [HOST[:PORT]]",
	.summary = "Check that this host will work and be fast",
	.description =
		"Moves data between two processes over each link, checks the libraries, limits "
		"and network that roi depends on, and says what to change. Given a HOST where "
		"`roi bench` is serving, it moves data to and from there too. The status is 1 if "
		"a check fails.",
	.examples = "  roi doctor\n"
		    "  roi doctor server.example  # while `roi bench` runs there\n",
	.flags =
		(const struct flag[]){
			{"json", NULL, "Print an array with an object for each check.", &as_json},
			{"port", "N", "The port of HOST's `roi bench`. The default is 7480.", &port},
			{0},
		},
	.subject = &host,
	.run = examine,
};
