/* What the command prints. Text from outside is escaped on its way to a terminal. */
#pragma once

#include "base/util.h"

#include <jansson.h>

/* Writes "roi: text" to standard error and returns `exit_status`. */
int complain(int exit_status, const char *format, ...) PRINTF_LIKE(2);

/* The same for a warning, which --log can turn off. */
void caution(const char *format, ...) PRINTF_LIKE(1);

/* Prints `text` in a column at least `width` wide. */
void print_column(const char *text, int width);

/* Prints `text` as indented lines that fit a terminal. */
void print_paragraph(const char *text, int indent);

/* A JSON string, even if `text` is not UTF-8. */
json_t *json_text(const char *text);

/* The same, or null for an empty one. */
json_t *json_optional(const char *text);
json_t *json_guid(uint64_t guid);

/* Prints and frees `value`, which is NULL if building it failed. Returns the exit status. */
int print_json(json_t *value);
