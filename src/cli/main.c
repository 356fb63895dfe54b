/* Finds the subcommand, and runs it. */
#include "cli/common/options.h"
#include "cli/common/output.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

extern const struct command run_command, bench_command, devices_command, settings_command;
extern const struct command manager_command, fabric_command;
extern const struct command top_command, doctor_command, cluster_command;

static const struct command *const commands[] = {
	&run_command,	  &cluster_command,  &bench_command,   &top_command,	&doctor_command,
	&devices_command, &settings_command, &manager_command, &fabric_command,
};

static void print_overview(FILE *to)
{
	fputs("roi gives unmodified RDMA programs an RDMA device that works over IP, with no\n"
	      "RDMA hardware, kernel module or root.\n"
	      "\n"
	      "Usage: roi COMMAND [OPTIONS]\n"
	      "\n"
	      "Commands:\n",
	      to);
	for (size_t i = 0; i < COUNT_OF(commands); i++)
		fprintf(to, "  %-10s %s\n", commands[i]->name, commands[i]->summary);
	fprintf(to,
		"\nTo start:\n%s\n"
		"`roi COMMAND --help` explains a command, and `roi --version` names the release.\n",
		run_command.examples);
}

static const struct command *command_named(const char *name)
{
	for (size_t i = 0; i < COUNT_OF(commands); i++)
		if (!strcmp(commands[i]->name, name))
			return commands[i];
	return NULL;
}

static int refuse_command(const char *name)
{
	if (*name == '-')
		return complain(EXIT_USAGE, "options follow the command, as in: roi run %s ...", name);
	return complain(
		EXIT_USAGE,
		"unknown command \"%s\"; `roi --help` lists the commands, and `roi run %s` runs "
		"a program of that name",
		name, name);
}

static int help(const char *topic)
{
	if (!topic)
		print_overview(stdout);
	else if (command_named(topic))
		print_command_help(command_named(topic));
	else
		return refuse_command(topic);
	return EXIT_SUCCESS;
}

static int dispatch(char **arguments)
{
	const char *first = arguments[0];

	if (is_help_option(first) || !strcmp(first, "help"))
		return help(arguments[1]);
	if (!strcmp(first, "--version")) {
		puts("roi " ROI_VERSION);
		return EXIT_SUCCESS;
	}
	const struct command *command = command_named(first);
	return command ? invoke(command, arguments + 1) : refuse_command(first);
}

int main(int count, char **arguments)
{
	if (count < 2) {
		print_overview(stderr);
		return EXIT_USAGE;
	}
	int status = dispatch(arguments + 1);
	if (fflush(stdout) || ferror(stdout))
		return complain(EXIT_FAILURE, "cannot write the output: %s", strerror(errno));
	return status;
}
