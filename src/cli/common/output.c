#include "cli/common/output.h"

#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { TEXT_SIZE = 8192, LINE_WIDTH = 80, JSON_DIGITS = 12 };

static void report(const char *prefix, const char *format, va_list arguments)
{
	char text[TEXT_SIZE], escaped[TEXT_SIZE];

	vsnprintf(text, sizeof(text), format, arguments);
	log_escape(escaped, sizeof(escaped), text);
	fprintf(stderr, "roi: %s%s\n", prefix, escaped);
}

int complain(int exit_status, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	report("", format, arguments);
	va_end(arguments);
	return exit_status;
}

void caution(const char *format, ...)
{
	va_list arguments;

	if (!log_enabled(LOG_LEVEL_WARN))
		return;
	va_start(arguments, format);
	report("warning: ", format, arguments);
	va_end(arguments);
}

void print_column(const char *text, int width)
{
	char escaped[TEXT_SIZE];

	log_escape(escaped, sizeof(escaped), text);
	printf("%-*s", width, escaped);
}

void print_paragraph(const char *text, int indent)
{
	size_t room = (size_t)(LINE_WIDTH - indent);

	while (*text) {
		size_t length = strlen(text);
		const char *space = length > room ? memrchr(text, ' ', room + 1) : NULL;

		if (space)
			length = (size_t)(space - text);
		printf("%*s%.*s\n", indent, "", (int)length, text);
		text += length + (space != NULL);
	}
}

json_t *json_text(const char *text)
{
	char escaped[TEXT_SIZE];
	json_t *string = json_string(text);

	if (string)
		return string;
	log_escape(escaped, sizeof(escaped), text);
	return json_string(escaped);
}

json_t *json_optional(const char *text)
{
	return *text ? json_text(text) : json_null();
}

json_t *json_guid(uint64_t guid)
{
	return json_sprintf("%04x:%04x:%04x:%04x", (uint16_t)(guid >> 48), (uint16_t)(guid >> 32),
			    (uint16_t)(guid >> 16), (uint16_t)guid);
}

int print_json(json_t *value)
{
	if (!value)
		return complain(EXIT_FAILURE, "out of memory");
	json_dumpf(value, stdout,
		   JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(JSON_DIGITS));
	putchar('\n');
	json_decref(value);
	return EXIT_SUCCESS;
}
