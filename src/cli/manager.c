/* `roi manager`: loads the fabric manager's module, and runs it. */
#include "manager/manager.h"

#include "cli/common/command.h"
#include "cli/common/module.h"
#include "cli/common/output.h"

#include <dlfcn.h>

static struct manager_options options = {.listen = "127.0.0.1"};

static int run_manager(char **operands)
{
	char path[PATH_MAX];
	int status = find_module(MANAGER_MODULE, path);

	(void)operands;
	if (status)
		return status;

	void *module = dlopen(path, RTLD_NOW);
	__typeof__(roi_manager_main) *manager_main = module ? dlsym(module, "roi_manager_main") : NULL;

	if (!manager_main)
		return complain(EXIT_FAILURE, "cannot load the manager: %s", dlerror());
	return manager_main(&options);
}

const struct command manager_command = {
	.name = "manager",
	.synopsis = "[--listen ADDR] [--etcd URL[,URL]] [--policy FILE] [SETTINGS]",
	.summary = "Run a fabric manager",
	.description =
		"Keeps the directory of a fabric's nodes, services and multicast groups, and hands "
		"out its partition policy. Programs join with --manager. One manager needs nothing "
		"else; several elect their master in etcd. It runs until SIGINT or SIGTERM.",
	.examples = "  roi manager                                   for this host only\n"
		    "  roi manager --listen :: --policy policy.ini\n"
		    "  roi manager --listen :: --etcd http://a:2379,http://b:2379,http://c:2379\n",
	.flags =
		(const struct flag[]){
			{"listen", "ADDR", "HOST or HOST:PORT. The default is 127.0.0.1:7470.",
			 &options.listen},
			{"etcd", "URL[,URL]", "The etcd that holds the election and the policy.",
			 &options.etcd},
			{"policy", "FILE",
			 "The policy. It is read again when it changes, and on SIGHUP.",
			 &options.policy},
			{0}},
	.run = run_manager,
};
