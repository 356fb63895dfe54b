/* What the parts of `roi doctor` share. */
#pragma once

#include "base/util.h"

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

enum verdict {
	VERDICT_OK,
	VERDICT_NOTE,	 /* something optional is absent */
	VERDICT_WARNING, /* roi works, but slowly or within narrow limits */
	VERDICT_FAILED,
};

/* Reports one check. `advice` says what to change, or is NULL. */
void doctor_find(const char *check, enum verdict verdict, const char *advice, const char *format, ...)
	PRINTF_LIKE(4);

/* A setting's value, or NULL if it is not given. */
const char *doctor_setting(const char *name);

/* These run roi's other commands. */
void check_links(void);
void check_modules(void);
void check_stock_libraries(void);
void check_peer(const char *host, uint16_t port);

bool has_memory_files(void);

void check_kernel(void);
void check_machine(void);
void check_network(void);
void check_manager(void);
