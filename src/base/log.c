#include "base/log.h"

#include "base/clock.h"
#include "base/settings.h"
#include "base/stack.h"
#include "base/stderr.h"

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { TEXT_SIZE = 768, ESCAPED_BYTE = 4, FRAME_SIZE = 32, BURST = 20 };

/* After a burst, one message in this time gets through. */
#define INTERVAL SECOND

static const char *const level_names[] = {
	[LOG_LEVEL_ERROR] = "error",
	[LOG_LEVEL_WARN] = "warning",
	[LOG_LEVEL_INFO] = "info",
	[LOG_LEVEL_DEBUG] = "debug",
};

/* No lock, so that a child of fork() can always log. */
static _Atomic uint64_t paid_off_at;
static atomic_uint dropped, refused;

atomic_bool log_may_debug = true;

bool log_enabled(enum log_level level)
{
	if (UNLIKELY(log_may_debug) && settings()->log < LOG_LEVEL_DEBUG)
		log_may_debug = false;
	return (uint32_t)level <= settings()->log;
}

/* A leaky bucket: each message owes INTERVAL, and the debt may not pass BURST of them. */
static bool within_rate(void)
{
	uint64_t now = clock_now(), due = atomic_load(&paid_off_at);

	do {
		if (due >= now + BURST * INTERVAL)
			return false;
	} while (!atomic_compare_exchange_weak(&paid_off_at, &due, MAX(due, now) + INTERVAL));
	return true;
}

/* The length of the UTF-8 character at `text`, or 0 if it is malformed or a control character. */
static size_t printable_length(const unsigned char *text)
{
	static const uint32_t smallest[] = {[2] = 0xa0, [3] = 0x800, [4] = 0x10000};

	if (*text < 0xc2 || *text > 0xf4)
		return *text >= ' ' && *text <= '~';
	size_t length = *text < 0xe0 ? 2 : *text < 0xf0 ? 3 : 4;
	uint32_t code = *text & (0x7fU >> length);
	for (size_t i = 1; i < length; i++) {
		if ((text[i] & 0xc0) != 0x80)
			return 0;
		code = code << 6 | (text[i] & 0x3fU);
	}
	bool surrogate = code >= 0xd800 && code <= 0xdfff;
	return code < smallest[length] || code > 0x10ffff || surrogate ? 0 : length;
}

size_t log_escape(char *escaped, size_t size, const char *text)
{
	size_t used = 0;

	while (*text && used + ESCAPED_BYTE < size) {
		size_t length = printable_length((const unsigned char *)text);

		memcpy(escaped + used, text, length);
		used += length;
		text += length;
		if (!length)
			used += (size_t)snprintf(escaped + used, size - used, "\\x%02x",
						 (unsigned char)*text++);
	}
	escaped[used] = '\0';
	return used;
}

/* Not inlined, so that the line and the formatting of its text are never on the stack together. */
NEVER_INLINE bool write_line(const char *frame, const char *text)
{
	char line[FRAME_SIZE + TEXT_SIZE];
	size_t length = (size_t)(stpcpy(line, frame) - line);

	length += log_escape(line + length, TEXT_SIZE, text);
	line[length++] = '\n';
	return stderr_write(line, length);
}

static bool write_framed(enum log_level level, const char *text)
{
	char frame[FRAME_SIZE];

	snprintf(frame, sizeof(frame), "roi[%d]: %s: ", getpid(), level_names[level]);
	return write_line(frame, text);
}

/* False if there is a count, and it still cannot be told. */
static bool tell_of_missing(atomic_uint *missing, const char *why, char text[TEXT_SIZE])
{
	unsigned count = atomic_exchange(missing, 0);

	if (!count)
		return true;
	snprintf(text, TEXT_SIZE, "%u messages were left out; %s", count, why);
	if (write_framed(LOG_LEVEL_WARN, text))
		return true;
	atomic_fetch_add(missing, count);
	return false;
}

static bool admit(enum log_level level, char text[TEXT_SIZE])
{
	if (level > LOG_LEVEL_WARN || log_enabled(LOG_LEVEL_DEBUG))
		return true;
	if (!within_rate()) {
		atomic_fetch_add(&dropped, 1);
		return false;
	}
	tell_of_missing(&dropped, "ROI_LOG=debug shows all", text);
	return true;
}

struct message {
	enum log_level level;
	bool limited;
	const char *format;
	va_list arguments;
};

static void write_message(void *argument)
{
	struct message *message = argument;
	enum log_level level = message->level;
	int saved_errno = errno;
	char text[TEXT_SIZE];

	if (message->limited ? admit(level, text) : log_enabled(level)) {
		bool has_room = tell_of_missing(&refused, "standard error did not take them", text);

		errno = saved_errno; /* for %m */
		stack_vformat(text, sizeof(text), message->format, message->arguments);
		if (!has_room || !write_framed(level, text))
			atomic_fetch_add(&refused, 1);
	}
	errno = saved_errno;
}

void log_write(enum log_level level, const char *format, ...)
{
	struct message message = {.level = level, .limited = true, .format = format};

	va_start(message.arguments, format);
	stack_call_deep(write_message, &message);
	va_end(message.arguments);
}

void log_unlimited(enum log_level level, const char *format, ...)
{
	struct message message = {.level = level, .limited = false, .format = format};

	va_start(message.arguments, format);
	stack_call_deep(write_message, &message);
	va_end(message.arguments);
}
