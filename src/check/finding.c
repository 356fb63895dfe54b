/* Printing findings once, counting them, and the summary. */
#include "base/log.h"
#include "base/settings.h"
#include "base/stderr.h"
#include "check/records.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TEXT_SIZE = 768, MOST_KINDS = 48, PLACES_SHOWN = 20 };

/* The findings of one grade and kind. */
static struct tally {
	const char *kind;
	enum grade grade;
	uint64_t count, hidden;
	unsigned places;
	const struct stack *shown[PLACES_SHOWN];
} tallies[MOST_KINDS];

static const char *const grade_names[] = {[GRADE_WARNING] = "warning", [GRADE_ERROR] = "error"};

void findings_forget(void)
{
	memset(tallies, 0, sizeof(tallies));
}

void finding_add_place(struct finding *finding, const char *event, const struct stack *stack)
{
	for (size_t i = 0; stack && i < FINDING_PLACES; i++) {
		if (!finding->places[i].event) {
			finding->places[i] = (struct place){event, stack};
			return;
		}
	}
}

static struct tally *tally_of(const struct finding *finding)
{
	struct tally *tally = tallies;

	while (tally < &tallies[MOST_KINDS - 1] && tally->kind &&
	       (tally->grade != finding->grade || strcmp(tally->kind, finding->kind) != 0))
		tally++;
	tally->kind = finding->kind;
	tally->grade = finding->grade;
	return tally;
}

static bool count_and_admit(const struct finding *finding)
{
	struct tally *tally = tally_of(finding);

	tally->count++;
	for (unsigned i = 0; i < tally->places; i++)
		if (tally->shown[i] == finding->places[0].stack)
			return false;
	if (tally->places == PLACES_SHOWN) {
		tally->hidden++;
		return false;
	}
	tally->shown[tally->places++] = finding->places[0].stack;
	return true;
}

/* A message is gathered and then written whole, so that processes do not mix their lines. */
struct message {
	FILE *out;
	char *text;
	size_t length;
};

static bool message_start(struct message *message)
{
	message->out = open_memstream(&message->text, &message->length);
	if (message->out)
		fprintf(message->out, "roi[%d]: check: ", getpid());
	return message->out;
}

static void message_send(struct message *message)
{
	fclose(message->out);
	stderr_write(message->text, message->length);
	free(message->text);
}

static void print(const struct finding *finding, const char *text)
{
	char escaped[TEXT_SIZE];
	struct message message;

	if (!message_start(&message))
		return;
	log_escape(escaped, sizeof(escaped), text);
	fprintf(message.out, "%s: %s: %s\n", grade_names[finding->grade], finding->kind, escaped);
	for (size_t i = 0; i < FINDING_PLACES && finding->places[i].event; i++) {
		fprintf(message.out, "  %s at:\n", finding->places[i].event);
		stack_print(message.out, finding->places[i].stack);
	}
	message_send(&message);
}

void report(const struct finding *finding, const char *format, ...)
{
	assert(records_lock_is_mine());
	int saved_errno = errno;
	char text[TEXT_SIZE];
	va_list arguments;

	if (!count_and_admit(finding))
		return;
	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	print(finding, text);
	errno = saved_errno;
}

static void print_tallies(FILE *out, enum grade grade)
{
	for (const struct tally *tally = tallies; tally < tallies + MOST_KINDS && tally->kind;
	     tally++) {
		if (tally->grade != grade)
			continue;
		fprintf(out, "  %s: %s: %" PRIu64 " at %u place%s", grade_names[grade], tally->kind,
			tally->count - tally->hidden, tally->places, PLURAL(tally->places));
		if (tally->hidden)
			fprintf(out, ", and %" PRIu64 " at places not shown", tally->hidden);
		fputc('\n', out);
	}
}

bool findings_summarise(void)
{
	uint64_t totals[GRADES] = {0};
	struct message message;

	for (size_t i = 0; i < MOST_KINDS; i++)
		totals[tallies[i].grade] += tallies[i].count;

	uint64_t errors = totals[GRADE_ERROR], warnings = totals[GRADE_WARNING];

	if ((errors || warnings || log_enabled(LOG_LEVEL_INFO)) && message_start(&message)) {
		fprintf(message.out, "summary: %" PRIu64 " error%s, %" PRIu64 " warning%s\n", errors,
			PLURAL(errors), warnings, PLURAL(warnings));
		print_tallies(message.out, GRADE_ERROR);
		print_tallies(message.out, GRADE_WARNING);
		message_send(&message);
	}
	return (errors && settings()->check_fail >= CHECK_FAIL_ERROR) ||
	       (warnings && settings()->check_fail == CHECK_FAIL_WARNING);
}
