#include "base/log.h"

#include "base/clock.h"
#include "base/settings.h"

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { TEXT_SIZE = 768, ESCAPED_BYTE = 4, FRAME_SIZE = 96, BURST = 20 };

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
static atomic_uint dropped;

bool log_enabled(enum log_level level)
{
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

static void write_line(enum log_level level, const char *text)
{
	char escaped[TEXT_SIZE], line[TEXT_SIZE + FRAME_SIZE];

	log_escape(escaped, sizeof(escaped), text);
	int length = snprintf(line, sizeof(line), "roi[%d]: %s: %s\n", getpid(), level_names[level],
			      escaped);
	while (write(STDERR_FILENO, line, (size_t)length) < 0 && errno == EINTR)
		continue;
}

static bool admit(enum log_level level)
{
	char text[FRAME_SIZE];

	if (level > LOG_LEVEL_WARN || log_enabled(LOG_LEVEL_DEBUG))
		return true;
	if (!within_rate()) {
		atomic_fetch_add(&dropped, 1);
		return false;
	}
	unsigned count = atomic_exchange(&dropped, 0);
	if (count) {
		snprintf(text, sizeof(text), "%u messages were left out; ROI_LOG=debug shows all",
			 count);
		write_line(LOG_LEVEL_WARN, text);
	}
	return true;
}

__attribute__((format(printf, 3, 0))) static void write_message(enum log_level level, bool limited,
								const char *format, va_list arguments)
{
	int saved_errno = errno;
	char text[TEXT_SIZE];

	if (limited ? admit(level) : log_enabled(level)) {
		errno = saved_errno; /* for %m */
		vsnprintf(text, sizeof(text), format, arguments);
		write_line(level, text);
	}
	errno = saved_errno;
}

void log_write(enum log_level level, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	write_message(level, true, format, arguments);
	va_end(arguments);
}

void log_unlimited(enum log_level level, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	write_message(level, false, format, arguments);
	va_end(arguments);
}
