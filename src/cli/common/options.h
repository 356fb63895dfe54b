/* A command's options: reading them, and its help. */
#pragma once

#include "cli/common/command.h"

bool is_help_option(const char *argument);
void print_command_help(const struct command *command);

/* Reads the options in `arguments`, puts the settings among them in the environment, checks the
 * environment, and runs the command. Returns the exit status. */
int invoke(const struct command *command, char **arguments);

enum { INTERFACE_TEXT_SIZE = 64 };

/* The option that names an interface that this host lacks, or NULL, and the first such. */
const char *find_absent_interface(char name[INTERFACE_TEXT_SIZE]);
