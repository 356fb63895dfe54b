#include "cli/common/launch.h"

#include "base/settings.h"
#include "cli/common/command.h"
#include "cli/common/module.h"
#include "cli/common/options.h"
#include "cli/common/output.h"
#include "cli/common/program.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define CHECK_HOOKS_NAME "libroi-check-hooks.so"

enum { EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

static bool list_holds(const char *list, const char *item)
{
	size_t length = strlen(item);

	for (const char *at = list; (at = strstr(at, item)); at++)
		if ((at == list || strchr(": ", at[-1])) && strchr(": ", at[length]))
			return true;
	return false;
}

enum position { AT_FRONT, AT_END };

static int add_separated(const char *variable, const char *item, enum position position,
			 const char *separator)
{
	const char *list = getenv(variable);
	char *longer;

	if (!list)
		list = "";
	if (list_holds(list, item))
		return EXIT_SUCCESS;
	if (asprintf(&longer, "%s%s%s", position == AT_END ? list : item, *list ? separator : "",
		     position == AT_END ? item : list) < 0)
		return complain(EXIT_FAILURE, "out of memory");
	int failed = setenv(variable, longer, true);
	free(longer);
	return failed ? complain(EXIT_FAILURE, "out of memory") : EXIT_SUCCESS;
}

static int add_to_list(const char *variable, const char *item, enum position position)
{
	return add_separated(variable, item, position, ":");
}

/* LD_PRELOAD splits at spaces and colons, and LD_LIBRARY_PATH at colons and semicolons. Neither has
 * an escape. */
static int arrange_preload(const char *name, enum position position)
{
	char preload[PATH_MAX];
	int status = find_module(name, preload);

	if (status)
		return status;
	if (!strpbrk(preload, " :"))
		return add_to_list("LD_PRELOAD", preload, position);
	if (strpbrk(preload, ":;"))
		return complain(
			EXIT_FAILURE,
			"the loader cannot preload %s, because it splits paths at '%c'; move or "
			"install roi to a path without that character",
			preload, *strpbrk(preload, ":;"));
	status = add_to_list("LD_LIBRARY_PATH", dirname(preload), AT_END);
	return status ? status : add_to_list("LD_PRELOAD", name, position);
}

/* The program would find out later, and might not say why it failed. */
static int require_modules(void)
{
	const char *absence = settings_want_checks() ? why_no_module(CHECKER_MODULE) : NULL;

	if (!absence && settings()->link == LINK_SCTP)
		absence = why_no_module(SCTP_MODULE);
	if (!absence && settings_want_tls())
		absence = why_no_module(TLS_MODULE);
	return absence ? complain(EXIT_FAILURE, "%s", absence) : EXIT_SUCCESS;
}

/* What the user preloads keeps its place, except that the hooks must see free() before an allocator. */
int launch_arrange_preloads(void)
{
	int status = arrange_preload(PRELOAD_NAME, AT_END);

	return status || !settings_want_checks() ? status : arrange_preload(CHECK_HOOKS_NAME, AT_FRONT);
}

/* valgrind splits its variable at spaces, and will not start if the file is missing. */
static int arrange_suppressions(void)
{
	char preload[PATH_MAX], option[2 * PATH_MAX];
	int status = find_module(PRELOAD_NAME, preload);

	if (status)
		return status;
	snprintf(option, sizeof(option), "--suppressions=%s/valgrind.supp", dirname(preload));
	if (strpbrk(option, " \t\n") || access(strchr(option, '=') + 1, R_OK))
		return EXIT_SUCCESS;
	return add_separated("VALGRIND_OPTS", option, AT_END, " ");
}

static int arrange_for_checkers(void)
{
	/* AddressSanitizer insists on loading first, lest a library take its malloc. Ours does not. */
	int status = add_to_list("ASAN_OPTIONS", "verify_asan_link_order=0", AT_END);

	return status ? status : arrange_suppressions();
}

static int explain_failure(const char *name, int error)
{
	/* Not by the error, which is EACCES if any directory in PATH is closed to this user. */
	if (!strchr(name, '/') && !program_exists(name))
		return complain(EXIT_NOT_FOUND, "cannot run %s: command not found", name);
	return complain(error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN, "cannot run %s: %s", name,
			strerror(error));
}

/* With FILE left out of `--pcap FILE PROGRAM ARGUMENT`, the program would be spoilt. So a file that is
 * to be written must be empty, or start as it should. */
static bool read_start(const char *path, void *start, size_t size)
{
	struct stat status;

	if (stat(path, &status) || !S_ISREG(status.st_mode) || !status.st_size)
		return false;

	int fd = open(path, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		return false;

	ssize_t length = read(fd, start, size);

	close(fd);
	return length > 0;
}

static bool holds_other_data(const char *path)
{
	const uint32_t pcap = 0xa1b2c3d4, nanosecond_pcap = 0xa1b23c4d, pcapng = 0x0a0d0d0a;
	uint32_t magic = 0;

	return read_start(path, &magic, sizeof(magic)) && magic != pcap && magic != nanosecond_pcap &&
	       magic != pcapng;
}

/* It is made now, so that a job in which nothing opens a device leaves an empty report. */
static int prepare_report(void)
{
	const char *path = setting_given(setting_named("report"));
	struct stat status;
	char first;

	/* Streams are left to the program: standard error may be a log with anything in it. */
	if (!path || !strncmp(path, "/dev/std", strlen("/dev/std")) ||
	    (stat(path, &status) == 0 && S_ISFIFO(status.st_mode)))
		return EXIT_SUCCESS;
	if (read_start(path, &first, 1) && !strchr("{ \r\n", first))
		return complain(EXIT_USAGE, "--report would append to %s, which is not a report", path);

	int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);

	if (fd < 0)
		return complain(EXIT_FAILURE, "cannot write the report %s: %s", path, strerror(errno));
	close(fd);
	return EXIT_SUCCESS;
}

/* The first process to find the capture empty takes it, so a new run starts by emptying it. One that is
 * locked is being written, as by a server that shares the name. */
static int prepare_capture(void)
{
	const char *path = setting_given(setting_named("pcap"));
	struct stat status;
	char absolute[PATH_MAX];

	if (!path || (stat(path, &status) == 0 && S_ISFIFO(status.st_mode)))
		return EXIT_SUCCESS;
	if (holds_other_data(path))
		return complain(EXIT_USAGE, "--pcap would overwrite %s, which is not a capture", path);

	int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
	bool ready = fd >= 0 && (flock(fd, LOCK_EX | LOCK_NB) || !ftruncate(fd, 0) || errno == EINVAL);

	/* The program may change its directory. */
	if (!ready || !realpath(path, absolute) || setenv("ROI_PCAP", absolute, true))
		return complain(EXIT_FAILURE, "cannot write the capture %s: %s", path, strerror(errno));
	close(fd);
	return EXIT_SUCCESS;
}

/* The program may change its directory before it opens them. */
static int anchor_files(void)
{
	static const char *const names[] = {"tls-ca", "tls-cert", "tls-key", "report"};
	char directory[PATH_MAX], absolute[2 * PATH_MAX];

	for (size_t i = 0; i < COUNT_OF(names); i++) {
		const struct setting *setting = setting_named(names[i]);
		const char *path = setting_given(setting);

		if (!path || *path == '/' || !getcwd(directory, sizeof(directory)))
			continue;
		snprintf(absolute, sizeof(absolute), "%s/%s", directory, path);
		if (setenv(setting_variable(setting).text, absolute, true))
			return complain(EXIT_FAILURE, "out of memory");
	}
	return EXIT_SUCCESS;
}

/* These are only warnings: the program may just be the launcher of the one that matters. */
static void warn_of_obstacles(const char *program)
{
	const char *obstacle = preload_obstacle(program);
	char absent[INTERFACE_TEXT_SIZE];

	if (obstacle)
		caution("%s %s, so roi cannot be loaded into it and it will not see the RDMA device",
			program, obstacle);

	const char *option = find_absent_interface(absent);

	if (option)
		caution("%s names \"%s\", which this host lacks; `ip link` lists the names", option,
			absent);
}

int launch_prepare(void)
{
	int status;

	if ((status = require_modules()) || (status = launch_arrange_preloads()) ||
	    (status = prepare_capture()) || (status = prepare_report()) || (status = anchor_files()))
		return status;
	return arrange_for_checkers();
}

int launch(char **command)
{
	warn_of_obstacles(*command);
	execvp(*command, command);
	return explain_failure(*command, errno);
}
