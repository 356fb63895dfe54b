/* The cluster's outermost process, and its init. */
#include "base/random.h"
#include "cli/cluster/cluster.h"
#include "cli/common/output.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { EXIT_BY_SIGNAL = 128, MAP_SIZE = 4096, FIRST_PIDS = 30000 };

static sigset_t awaited, callers_mask;
static struct sigaction callers_action;

static void hold_signals(void)
{
	static const int numbers[] = {SIGCHLD, SIGHUP,	SIGINT,	 SIGQUIT,
				      SIGTERM, SIGUSR1, SIGUSR2, SIGALRM};

	for (size_t i = 0; i < COUNT_OF(numbers); i++)
		sigaddset(&awaited, numbers[i]);
	sigprocmask(SIG_BLOCK, &awaited, &callers_mask);
	/* Were it ignored, no child would leave a status. */
	sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, &callers_action);
}

/* Reaps every child, until `child` ends. The terminal's signals reach COMMAND by themselves. The
 * outermost process queues the others for init, which so knows them from those sent to the whole group.
 */
static int supervise(pid_t child, bool is_init)
{
	siginfo_t cause;
	int status;

	for (;;) {
		if (sigwaitinfo(&awaited, &cause) < 0)
			continue;
		if (cause.si_signo != SIGCHLD) {
			if (is_init && cause.si_code == SI_QUEUE)
				kill(child, cause.si_signo);
			/* The hang-up of a session's leader comes from the kernel, to it alone. */
			if (!is_init && (cause.si_code != SI_KERNEL ||
					 (cause.si_signo != SIGINT && cause.si_signo != SIGQUIT)))
				sigqueue(child, cause.si_signo, (union sigval){0});
		}
		for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;)
			if (ended == child)
				return WIFEXITED(status) ? WEXITSTATUS(status)
							 : EXIT_BY_SIGNAL + WTERMSIG(status);
	}
}

/* The user stays who they are, since mpirun will not run as root. So the rights to enter a host and to
 * work on its links must pass through exec. They hold only over the cluster. */
static bool hand_down_capabilities(void)
{
	static const int wanted[] = {CAP_SYS_ADMIN, CAP_SYS_CHROOT, CAP_SYS_PTRACE, CAP_NET_ADMIN,
				     CAP_NET_RAW};
	struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];

	if (syscall(SYS_capget, &header, sets))
		return false;
	for (size_t i = 0; i < COUNT_OF(wanted); i++) {
		sets[0].inheritable |= 1U << wanted[i];
		if (syscall(SYS_capset, &header, sets) ||
		    prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, wanted[i], 0, 0))
			return false;
	}
	return true;
}

static int start_hosts(struct plan *plan, unsigned first, unsigned last)
{
	unsigned ready = 0;
	int ends[2];
	char byte;

	if (pipe2(ends, O_CLOEXEC))
		return complain(EXIT_FAILURE, "cannot make a pipe: %s", strerror(errno));
	for (unsigned host = first; host <= last; host++) {
		pid_t keeper = fork();

		if (keeper < 0)
			return complain(EXIT_FAILURE, "cannot start " HOST_NAME ": %s", host,
					strerror(errno));
		if (!keeper)
			_exit(keep_host(plan, host, ends[1]));
		plan->keepers[host] = keeper;
	}
	close(ends[1]);
	while (read(ends[0], &byte, 1) == 1)
		ready++;
	close(ends[0]);
	return first + ready > last ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int save_plan(const struct plan *plan)
{
	FILE *file = fopen(PLAN_FILE, "we");

	if (!file || !fwrite(plan, sizeof(*plan), 1, file) || fclose(file))
		return complain(EXIT_FAILURE, "cannot write " PLAN_FILE ": %s", strerror(errno));
	return EXIT_SUCCESS;
}

/* Programs name their files in /tmp by host and process id, and other clusters have the same host
 * names. A kernel may lack the file. */
static void scatter_pids(void)
{
	uint32_t number;

	random_fill(&number, sizeof(number));
	write_file("/proc/sys/kernel/ns_last_pid", 0, "%u", 1 + number % FIRST_PIDS);
}

static int build(struct plan *plan)
{
	int status;

	if (mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL))
		return explain_refusal("mount /proc");
	if (!hand_down_capabilities())
		return explain_refusal("keep capabilities");
	scatter_pids();
	/* The first host goes alone, so that what is wrong with all is said once. */
	if ((status = make_shared_files(plan)) || (status = make_switches(plan)) ||
	    (status = start_hosts(plan, 1, 1)) || (status = start_hosts(plan, 2, plan->hosts)))
		return status;
	return save_plan(plan);
}

/* The outermost process writes to `tether` once the ids are mapped, and keeps it open for life. */
static int be_init(struct plan *plan, char **command, int tether)
{
	char byte;

	prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (read(tether, &byte, 1) != 1 || poll(&(struct pollfd){tether, POLLIN, 0}, 1, 0))
		return EXIT_FAILURE;
	close(tether);

	int status = build(plan);

	if (status)
		return status;

	pid_t job = fork();

	if (job < 0)
		return complain(EXIT_FAILURE, "cannot start %s: %s", *command, strerror(errno));
	if (!job) {
		sigaction(SIGCHLD, &callers_action, NULL);
		sigprocmask(SIG_SETMASK, &callers_mask, NULL);
		_exit(run_on_host(plan, 1, command));
	}
	status = supervise(job, true);
	print_summary(plan);
	return status;
}

static int write_map(pid_t init, const char *name, const char *text)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/%d/%s", init, name);
	return write_file(path, 0, "%s", text);
}

/* Root keeps every id that it has, and with them its rights over other users' files. */
static bool map_all_ids(pid_t init, const char *name)
{
	char path[64], line[64], map[MAP_SIZE] = "";

	snprintf(path, sizeof(path), "/proc/self/%s", name);

	FILE *own = geteuid() ? NULL : fopen(path, "re");

	while (own && fgets(line, sizeof(line), own)) {
		char *rest;
		unsigned long first = strtoul(line, &rest, 10);

		(void)strtoul(rest, &rest, 10);
		snprintf(map + strlen(map), sizeof(map) - strlen(map), "%lu %lu%s", first, first, rest);
	}
	return own && !fclose(own) && !write_map(init, name, map);
}

static int map_own_id(pid_t init, const char *name, unsigned id)
{
	char map[64];

	snprintf(map, sizeof(map), "%u %u 1\n", id, id);
	return write_map(init, name, map);
}

static int map_ids(pid_t init)
{
	int error = map_all_ids(init, "uid_map") ? 0 : map_own_id(init, "uid_map", geteuid());

	if (error || map_all_ids(init, "gid_map"))
		return error;
	error = write_map(init, "setgroups", "deny");
	return error ? error : map_own_id(init, "gid_map", getegid());
}

int cluster_run(struct plan *plan, char **command)
{
	const long namespaces = CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWNET;
	int tether[2];

	if (pipe2(tether, O_CLOEXEC))
		return complain(EXIT_FAILURE, "cannot make a pipe: %s", strerror(errno));
	hold_signals();

	pid_t init = (pid_t)syscall(SYS_clone, namespaces | SIGCHLD, 0L, 0L, 0L, 0L);

	if (init < 0)
		return explain_refusal("make a user namespace");
	if (!init) {
		close(tether[1]);
		_exit(be_init(plan, command, tether[0]));
	}
	if ((errno = map_ids(init)) || write(tether[1], "", 1) != 1)
		return explain_refusal("map your user id");
	return supervise(init, false);
}
