/* `roi cluster`: its options, and the plan that they make. */
#include "cli/cluster/cluster.h"

#include "base/settings.h"
#include "cli/common/command.h"
#include "cli/common/launch.h"
#include "cli/common/options.h"
#include "cli/common/output.h"
#include "cli/common/values.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *hosts_option = "2", *rails_option;

static bool has_interface(const struct plan *plan, const char *name)
{
	for (unsigned network = 0; network < plan->networks; network++)
		if (!strcmp(plan->on[network].interface, name))
			return true;
	return !strcmp(name, "lo");
}

/* The kernel refuses these, or takes them for a pattern. */
static bool is_reserved(const char *name)
{
	return !strcmp(name, "all") || !strcmp(name, "default") || !strcmp(name, ".") ||
	       !strcmp(name, "..") || strchr(name, '%');
}

static int add_rail(struct plan *plan, struct nic_spec spec)
{
	if (plan->networks == COUNT_OF(plan->on))
		return complain(EXIT_USAGE,
				"--nics names more than %d devices, which is the most rails",
				MAX_RAILS);
	if (!*spec.interface)
		snprintf(spec.interface, sizeof(spec.interface), "rail%u", plan->networks - FIRST_RAIL);
	if (is_reserved(spec.interface))
		return complain(EXIT_USAGE, "in --nics, no interface can be named \"%s\"",
				spec.interface);
	if (has_interface(plan, spec.interface))
		return complain(EXIT_USAGE,
				"in --nics, %s needs an interface of its own, and %s is taken",
				spec.name, spec.interface);
	plan->on[plan->networks++] = spec;
	return EXIT_SUCCESS;
}

static int plan_networks(struct plan *plan)
{
	const char *nics = setting_given(setting_named("nics"));
	struct nic_spec spec = {0};
	uint32_t rails = 1;
	int status = EXIT_SUCCESS;

	if (rails_option && !read_number("--rails", rails_option, 1, MAX_RAILS, &rails))
		return EXIT_USAGE;
	plan->networks = FIRST_RAIL;
	for (unsigned rail = 0; !status && (nics ? nics_at(nics, rail, &spec) : rail < rails); rail++) {
		if (!nics)
			snprintf(spec.name, sizeof(spec.name), "roi%u", rail);
		status = add_rail(plan, spec);
	}
	if (!status && rails_option && plan->networks - FIRST_RAIL != rails)
		return complain(EXIT_USAGE, "--rails is %u, but --nics names %u; a rail has one device",
				rails, plan->networks - FIRST_RAIL);

	char name[IF_NAMESIZE] = "eth0";

	for (unsigned number = 0; has_interface(plan, name); number++)
		snprintf(name, sizeof(name), "mgmt%u", number);
	memcpy(plan->on[MANAGEMENT].interface, name, sizeof(name));
	return status;
}

static int name_devices(const struct plan *plan)
{
	char list[sizeof(plan->on)] = "";

	for (unsigned network = FIRST_RAIL; network < plan->networks; network++)
		snprintf(list + strlen(list), sizeof(list) - strlen(list), "%s%s=%s", *list ? "," : "",
			 plan->on[network].name, plan->on[network].interface);
	/* The interfaces that it names are not inside. */
	unsetenv("ROI_INTERFACE");
	return setenv("ROI_NICS", list, true) ? complain(EXIT_FAILURE, "out of memory") : EXIT_SUCCESS;
}

static int start(char **command)
{
	static struct plan plan;
	int status;

	if (!*command)
		return complain(EXIT_USAGE,
				"name a command to run, as in: roi cluster -- ssh node2 ibv_devinfo");
	if (!read_number("-n", hosts_option, 1, MAX_HOSTS, &plan.hosts))
		return EXIT_USAGE;
	if (!access(PLAN_FILE, F_OK))
		return complain(EXIT_FAILURE, "this is a cluster's host already; `roi cluster exec "
					      "HOST COMMAND` reaches another");
	if ((status = plan_networks(&plan)) || (status = name_devices(&plan)) ||
	    (status = launch_prepare()))
		return status;
	return cluster_run(&plan, command);
}

extern const struct command cluster_command;

static int run_verb(int (*run)(char **words), char **words)
{
	if (run == inside_remote_shell || !*words || !is_help_option(*words))
		return run(words);
	print_command_help(&cluster_command);
	return EXIT_SUCCESS;
}

static int cluster(char **operands)
{
	static const struct {
		const char *name;
		int (*run)(char **words);
	} verbs[] = {{"exec", inside_exec},
		     {"cut", inside_cut},
		     {"mend", inside_mend},
		     {REMOTE_SHELL_VERB, inside_remote_shell}};
	bool may_be_verb = *operands && strcmp(operands[-1], "--") != 0;

	for (size_t i = 0; may_be_verb && i < COUNT_OF(verbs); i++)
		if (!strcmp(*operands, verbs[i].name))
			return run_verb(verbs[i].run, operands + 1);
	return start(operands);
}

const struct command cluster_command = {
	.name = "cluster",
	.synopsis = "[-n HOSTS] [--rails N] [SETTINGS] [--] COMMAND [ARGUMENT...]",
	.summary = "Run a job on several hosts, made on this one with no privilege",
	.description =
		"Makes the hosts node1, node2 and so on, each with an RDMA device on each rail, runs "
		"COMMAND on node1, and returns its status. They share this host's files, and have no "
		"route outside. Inside, `ssh` reaches a host, and `exec` does so with no shell. `cut` "
		"takes away a host's link on one rail, counted from 0, or on all, and `mend` gives "
		"it back.",
	.examples = "  roi cluster -- ssh node2 ibv_devinfo\n"
		    "  roi cluster -n 4 --rails 2 -- ./job.sh\n"
		    "  roi cluster -n 4 --nics mlx5_0=ib0,mlx5_1=ib1 --profile ib -- ./job.sh\n"
		    "  roi cluster exec node2 hostname       inside a cluster\n"
		    "  roi cluster cut node2:1\n"
		    "  roi cluster mend node2:1\n",
	.flags =
		(const struct flag[]){
			{"n", "HOSTS", "How many hosts, up to 128. The default is 2.", &hosts_option},
			{"rails", "N",
			 "How many rails, up to 8. The default is one for each device of --nics.",
			 &rails_option},
			{0},
		},
	.takes_operands = true,
	.run = cluster,
};
