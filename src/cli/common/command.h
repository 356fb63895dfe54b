/* A subcommand is a file or folder that defines a struct command, and a row of the table in main.c. */
#pragma once

#include <stdbool.h>

enum { EXIT_USAGE = 2 };

/* An option of one command. Every command takes the settings too. */
struct flag {
	const char *name;	 /* a single letter follows one dash */
	const char *placeholder; /* for its value; NULL if it takes none */
	const char *help;
	const char **given; /* receives the value, or the name if it takes none */
};

struct command {
	const char *name;
	const char *synopsis; /* what follows the name */
	const char *summary;
	const char *description;
	const char *examples;	     /* whole lines */
	const struct flag *flags;    /* up to one with no name; may be NULL */
	const char *const *settings; /* if only these matter to it, up to a NULL */
	bool takes_operands;	     /* options end at the first */
	const char **subject;	     /* if set, receives one word from among the options */
	/* The operands end with NULL. Returns the exit status. */
	int (*run)(char **operands);
};
