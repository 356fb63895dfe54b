/* `roi run`: starts a program with the verbs face preloaded. */
#include "cli/common/command.h"
#include "cli/common/launch.h"
#include "cli/common/output.h"

static int run_program(char **operands)
{
	if (!*operands)
		return complain(EXIT_USAGE, "name a program to run, as in: roi run ibv_devinfo");

	int status = launch_prepare();

	return status ? status : launch(operands);
}

const struct command run_command = {
	.name = "run",
	.synopsis = "[SETTINGS] [--] PROGRAM [ARGUMENT...]",
	.summary = "Run a libibverbs or librdmacm program on roi's device",
	.description =
		"Runs PROGRAM with the RDMA device roi0, which the programs that it starts have "
		"too. roi becomes PROGRAM, so signals and the exit status are PROGRAM's own. The "
		"status is 127 if PROGRAM is not found, and 126 if it cannot be run.",
	.examples = "  roi run ibv_devinfo                   see the device\n"
		    "  roi run rping -s                      a server, on one host\n"
		    "  roi run rping -c -a HOST -C 3 -v      its client, on the same or another\n",
	.takes_operands = true,
	.run = run_program,
};
