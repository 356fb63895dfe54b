/* What can be done from within a cluster: reaching a host, and cutting its links. */
#include "cli/cluster/cluster.h"
#include "cli/common/command.h"
#include "cli/common/launch.h"
#include "cli/common/namespace.h"
#include "cli/common/output.h"

#include <errno.h>
#include <netdb.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { EXIT_SSH = 255 };

/* OpenSSH's. */
#define SSH_OPTIONS "+46AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"
#define SSH_OPTIONS_REFUSED "DGLNOQRVWw"
/* What scp and sftp talk to, in the places where distributions keep it. */
#define SFTP_SERVER                                                                                \
	"PATH=/usr/lib/openssh:/usr/libexec/openssh:/usr/lib/ssh:/usr/libexec; "                   \
	"command -v sftp-server >/dev/null && exec sftp-server; "                                  \
	"echo 'roi: this needs sftp-server (in Debian, openssh-sftp-server), or use scp -O' >&2; " \
	"exit 255"

int run_on_host(const struct plan *plan, unsigned host, char **command)
{
	static const char *const kinds[] = {"net", "uts", "ipc", "mnt"};
	char directory[PATH_MAX];
	bool has_directory = getcwd(directory, sizeof(directory));

	for (size_t i = 0; i < COUNT_OF(kinds); i++)
		if (!enter_namespace(plan->keepers[host], kinds[i]))
			return complain(EXIT_FAILURE, "cannot enter " HOST_NAME ": %s", host,
					strerror(errno));
	if (has_directory && chdir(directory))
		caution("starting in /, since %s cannot be reached on " HOST_NAME ": %s", directory,
			host, strerror(errno));
	return launch(command);
}

static bool load_plan(struct plan *plan)
{
	FILE *file = fopen(PLAN_FILE, "re");
	bool loaded = file && fread(plan, sizeof(*plan), 1, file) && plan->hosts <= MAX_HOSTS &&
		      plan->networks <= COUNT_OF(plan->on);

	if (file)
		fclose(file);
	if (!loaded)
		complain(EXIT_FAILURE,
			 "this works only inside a cluster; start one with: roi cluster -- COMMAND");
	return loaded;
}

static struct in_addr resolve(const char *name)
{
	struct addrinfo *found;
	struct in_addr address = {0};

	if (getaddrinfo(name, NULL, &(struct addrinfo){.ai_family = AF_INET}, &found))
		return address;
	address = ((struct sockaddr_in *)found->ai_addr)->sin_addr;
	freeaddrinfo(found);
	return address;
}

/* By any of its names or addresses. 0 if there is none, having complained. */
static unsigned find_host(const struct plan *plan, const char *name)
{
	struct in_addr address = resolve(name);
	char own[HOST_NAME_MAX + 1];

	if (ntohl(address.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET &&
	    !gethostname(own, sizeof(own)))
		address = resolve(own);

	unsigned host = host_at(plan, address);

	if (!host)
		complain(EXIT_USAGE,
			 "there is no host \"%s\"; the cluster has " HOST_NAME " to " HOST_NAME, name,
			 1, plan->hosts);
	return host;
}

/* A launcher may have emptied the environment, counting on a login to fill it, or have set
 * an LD_PRELOAD of its own. */
static int restore_environment(void)
{
	FILE *file = fopen(ENVIRONMENT_FILE, "re");
	char *entry = NULL, *equals;
	size_t size;

	while (file && getdelim(&entry, &size, '\0', file) > 0)
		if ((equals = strchr(entry, '='))) {
			*equals = '\0';
			setenv(entry, equals + 1, false);
		}
	free(entry);
	if (file)
		fclose(file);
	return launch_arrange_preloads();
}

int inside_exec(char **words)
{
	struct plan plan;

	if (!load_plan(&plan))
		return EXIT_FAILURE;

	char **command = *words ? words + 1 + (words[1] && !strcmp(words[1], "--")) : words;

	if (!*command)
		return complain(EXIT_USAGE,
				"the usage is: roi cluster exec HOST COMMAND [ARGUMENT...]");

	unsigned host = find_host(&plan, *words);

	if (!host)
		return EXIT_USAGE;
	return restore_environment() ? EXIT_FAILURE : run_on_host(&plan, host, command);
}

static bool names_rail(const struct plan *plan, unsigned network, const char *word)
{
	char number[16];

	snprintf(number, sizeof(number), "%u", network - FIRST_RAIL);
	return !strcmp(word, number) || !strcmp(word, plan->on[network].name) ||
	       !strcmp(word, plan->on[network].interface);
}

static int set_cables(char **words, bool plugged)
{
	struct plan plan;

	if (!load_plan(&plan))
		return EXIT_FAILURE;
	if (!words[0] || words[1])
		return complain(EXIT_USAGE, "the usage is: roi cluster cut|mend HOST[:RAIL]");

	char *rail = *words;
	unsigned host = find_host(&plan, strsep(&rail, ":")), matched = 0;

	if (!host)
		return EXIT_USAGE;
	for (unsigned network = FIRST_RAIL; network < plan.networks; network++) {
		if (rail && !names_rail(&plan, network, rail))
			continue;
		if (set_cable(&plan, host, network, plugged))
			return EXIT_FAILURE;
		matched++;
	}
	return matched ? EXIT_SUCCESS
		       : complain(EXIT_USAGE,
				  "there is no rail \"%s\"; give a number from 0 to %u, or a device or "
				  "interface",
				  rail, plan.networks - FIRST_RAIL - 1);
}

int inside_cut(char **words)
{
	return set_cables(words, false);
}

int inside_mend(char **words)
{
	return set_cables(words, true);
}

struct ssh_options {
	bool has_no_input, goes_to_background, wants_terminal, is_subsystem;
};

/* Moves `*words` past them. Those about logging in have nothing to do here. */
static bool take_ssh_options(char ***words, struct ssh_options *options)
{
	char **arguments = *words - 1;
	int count = 0;

	while (arguments[count])
		count++;
	optind = opterr = 0;
	for (int letter; (letter = getopt(count, arguments, SSH_OPTIONS)) != -1;) {
		if (letter == '?' || strchr(SSH_OPTIONS_REFUSED, letter))
			return !complain(
				EXIT_SSH, "a cluster's ssh only runs commands, and does not take -%c%s",
				letter == '?' ? optopt : letter, letter == '?' ? " like this" : "");
		options->has_no_input |= letter == 'n' || letter == 'f';
		options->goes_to_background |= letter == 'f';
		options->wants_terminal |= letter == 't';
		options->is_subsystem |= letter == 's';
	}
	*words = arguments + optind;
	return true;
}

static char *join(char **words)
{
	char *line = NULL;
	size_t size;
	FILE *stream = open_memstream(&line, &size);

	for (char **word = words; stream && *word; word++)
		fprintf(stream, "%s%s", word == words ? "" : " ", *word);
	return stream && !fclose(stream) ? line : NULL;
}

static int run_shell(const struct plan *plan, unsigned host, char **words)
{
	char *shell = getenv("SHELL"), *line = join(words);
	char *command[] = {shell && *shell ? shell : "/bin/sh", *words ? "-c" : NULL, line, NULL};

	if (line)
		run_on_host(plan, host, command);
	else
		complain(EXIT_SSH, "out of memory");
	free(line);
	return EXIT_SSH;
}

/* As under sshd, the command has a session of its own, so its `kill 0` reaches no further. This returns
 * only in the child, which gets SIGTERM if the caller is killed. */
static void start_session(void)
{
	/* Were it ignored, the child would leave no status. */
	signal(SIGCHLD, SIG_DFL);

	pid_t caller = getpid(), child = fork();
	int status;

	if (!child) {
		prctl(PR_SET_PDEATHSIG, SIGTERM);
		if (getppid() != caller)
			_exit(EXIT_SSH);
		setsid();
		return;
	}
	if (child < 0 || waitpid(child, &status, 0) < 0)
		_exit(complain(EXIT_SSH, "cannot start a session: %s", strerror(errno)));
	_exit(WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_SSH);
}

int inside_remote_shell(char **words)
{
	struct ssh_options options = {0};
	struct plan plan;

	if (!load_plan(&plan) || !take_ssh_options(&words, &options))
		return EXIT_SSH;
	if (!*words)
		return complain(EXIT_SSH, "the usage is: ssh [OPTIONS] [USER@]HOST [COMMAND]");

	const char *at = strrchr(*words, '@');
	unsigned host = find_host(&plan, at ? at + 1 : *words);

	words++;
	if (!host || !take_ssh_options(&words, &options))
		return EXIT_SSH;
	if (options.is_subsystem && (!*words || strcmp(*words, "sftp") != 0))
		return complain(EXIT_SSH, "a cluster's only subsystem is sftp");
	if ((options.has_no_input && !freopen("/dev/null", "r", stdin)) ||
	    (options.goes_to_background && daemon(true, true)))
		return complain(EXIT_SSH, "cannot leave the terminal: %s", strerror(errno));
	if (restore_environment())
		return EXIT_SSH;
	if (*words && !options.wants_terminal && !options.goes_to_background)
		start_session();
	if (options.is_subsystem)
		return run_on_host(&plan, host, (char *[]){"/bin/sh", "-c", SFTP_SERVER, NULL});
	return run_shell(&plan, host, words);
}
