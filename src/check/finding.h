/* Call stacks, and the findings that show them. All but stack_here() need the records locked. */
#pragma once

#include "base/util.h"

#include <stdbool.h>
#include <stdio.h>

/* Equal stacks are one object, which lasts as long as the process. NULL is an unknown one. */
struct stack;

const struct stack *stack_here(void);

/* A line for each of the program's frames. */
void stack_print(FILE *out, const struct stack *stack);

/* What happened somewhere, as in "posted". */
struct place {
	const char *event;
	const struct stack *stack;
};

enum { FINDING_PLACES = 4 };

/* An error is a fault on any device. A warning is something that a correct program may do too. */
enum grade { GRADE_WARNING, GRADE_ERROR, GRADES };

/* Two are the same finding if they agree in grade, kind and first place. */
struct finding {
	enum grade grade;
	const char *kind;
	struct place places[FINDING_PLACES];
};

#define ERROR(kind, ...) (&(struct finding){GRADE_ERROR, kind, {__VA_ARGS__}})
#define WARNING(kind, ...) (&(struct finding){GRADE_WARNING, kind, {__VA_ARGS__}})

void finding_add_place(struct finding *finding, const char *event, const struct stack *stack);

/* Counts it, and prints it if it is new. errno is kept. */
void report(const struct finding *finding, const char *format, ...) PRINTF_LIKE(2);

/* Prints the counts, if there are any, and says whether they should fail the program. */
bool findings_summarise(void);

void findings_forget(void);
