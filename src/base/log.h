/* Messages on standard error, one line and one write each, as "roi[pid]: level: text". Control
 * characters are escaped, so a peer's text is safe to log. errno is kept. Errors and warnings are
 * limited in rate, so that a peer cannot flood the terminal. What the stream does not take is left
 * out, and counted (base/stderr.h). */
#pragma once

#include "base/util.h"

#include <stdatomic.h>
#include <stdbool.h>

enum log_level { LOG_LEVEL_OFF, LOG_LEVEL_ERROR, LOG_LEVEL_WARN, LOG_LEVEL_INFO, LOG_LEVEL_DEBUG };

/* It spares the data path a call. False once the level is known to be lower. */
extern atomic_bool log_may_debug;

bool log_enabled(enum log_level level);
void log_write(enum log_level level, const char *format, ...) PRINTF_LIKE(2);

/* Copies as much of `text` as fits, with control characters and malformed UTF-8 as \xNN. Returns the
 * copy's length. */
size_t log_escape(char *escaped, size_t size, const char *text);

/* For what the user has asked to see all of, however much it is. */
void log_unlimited(enum log_level level, const char *format, ...) PRINTF_LIKE(2);

#define LOG_AT(level, ...) (log_enabled(level) ? log_write(level, __VA_ARGS__) : (void)0)
/* Something that the program asked for has failed. */
#define log_error(...) LOG_AT(LOG_LEVEL_ERROR, __VA_ARGS__)
/* Something is wrong, and the program may not notice. This is the default level. */
#define log_warn(...) LOG_AT(LOG_LEVEL_WARN, __VA_ARGS__)
/* Connections come and go; calls are refused. */
#define log_info(...) LOG_AT(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_debug(...) (UNLIKELY(log_may_debug) ? LOG_AT(LOG_LEVEL_DEBUG, __VA_ARGS__) : (void)0)
