/* The checks that move data. Each runs this command again, since a process takes its settings once. */
#include "base/clock.h"
#include "base/settings.h"
#include "cli/common/module.h"
#include "cli/common/output.h"
#include "cli/common/program.h"
#include "cli/doctor/doctor.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define LOOPBACK "127.0.0.1"

enum { PATIENCE_SECONDS = 60, OUTPUT_SIZE = 8192, NAME_SIZE = 32, ADVICE_SIZE = 512 };

struct child {
	pid_t pid;
	int fd; /* its standard output and error */
	size_t length;
	char output[OUTPUT_SIZE];
};

enum trial { TRIAL_PLAIN, TRIAL_TLS, TRIAL_REMOTE };

#define FORGET(...) forget(WORDS(__VA_ARGS__))

static void forget(const char *const *variables)
{
	for (; *variables; variables++)
		unsetenv(*variables);
}

/* A trial is no part of the user's program, and one on this host tests one thing alone. */
static void adjust_settings(enum trial trial)
{
	FORGET("ROI_FAULT", "ROI_PCAP", "ROI_CHECK", "ROI_CHECK_FAIL", "ROI_MANAGER",
	       "ROI_MANAGER_REQUIRED");
	setenv("ROI_LOG", "off", true);
	if (trial == TRIAL_REMOTE)
		return;
	FORGET("ROI_PROFILE", "ROI_PORT_OFFSET", "ROI_DEVICE", "ROI_NICS", "ROI_FAILOVER",
	       "ROI_MULTIPATH");
	setenv("ROI_INTERFACE", "lo", true);
	if (trial == TRIAL_PLAIN)
		FORGET("ROI_TLS_CA", "ROI_TLS_CERT", "ROI_TLS_KEY", "ROI_TLS_NAMES");
}

static void start(struct child *child, enum trial trial, const char *const *words)
{
	int ends[2];

	*child = (struct child){0};
	if (pipe2(ends, O_CLOEXEC) || (child->pid = fork()) < 0)
		exit(complain(EXIT_FAILURE, "cannot start a process: %s", strerror(errno)));
	if (child->pid) {
		child->fd = ends[0];
		close(ends[1]);
		return;
	}
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	dup2(ends[1], STDOUT_FILENO);
	dup2(ends[1], STDERR_FILENO);
	adjust_settings(trial);
	execv("/proc/self/exe", (char *const *)words);
	_exit(complain(EXIT_FAILURE, "cannot run /proc/self/exe: %s", strerror(errno)));
}

/* Reads up to the end of the output, or of its first line. False if that does not come. */
static bool read_output(struct child *child, bool one_line)
{
	uint64_t deadline = clock_now() + PATIENCE_SECONDS * SECOND;

	while (!(one_line && strchr(child->output, '\n'))) {
		struct pollfd watch = {.fd = child->fd, .events = POLLIN};
		uint64_t now = clock_now();

		if (now >= deadline || poll(&watch, 1, (int)((deadline - now) / MILLISECOND)) <= 0)
			return false;

		ssize_t got =
			read(child->fd, child->output + child->length, OUTPUT_SIZE - 1 - child->length);

		if (got <= 0)
			break;
		child->length += (size_t)got;
	}
	return true;
}

static int reap(struct child *child)
{
	int status = -1;

	close(child->fd);
	waitpid(child->pid, &status, 0);
	return status;
}

/* False if it fails, and then its output says why. */
static bool run(struct child *child, enum trial trial, const char *const *words)
{
	start(child, trial, words);

	bool ended = read_output(child, false);

	if (!ended)
		kill(child->pid, SIGKILL);

	int status = reap(child);

	if (!ended)
		snprintf(child->output, OUTPUT_SIZE, "no result within %d s", PATIENCE_SECONDS);
	else if (WIFSIGNALED(status))
		snprintf(child->output, OUTPUT_SIZE, "the test was ended by: %s",
			 strsignal(WTERMSIG(status)));
	return status == 0;
}

static const char *complaint_of(struct child *child)
{
	static const char prefix[] = "roi: ";

	child->output[strcspn(child->output, "\n")] = '\0';
	return child->output + (strncmp(child->output, prefix, strlen(prefix)) ? 0 : strlen(prefix));
}

/* The best of the operations' figures in what `roi bench --json` printed. */
static void report_figures(const char *check, const char *printed)
{
	json_t *rows = json_loads(printed, 0, NULL);
	const char *link = json_string_value(json_object_get(json_array_get(rows, 0), "link"));
	double latency = 0, bandwidth = 0;

	for (size_t i = 0; i < json_array_size(rows); i++) {
		const json_t *row = json_array_get(rows, i);
		double median = json_number_value(json_object_get(row, "median_us"));

		if (median > 0 && (latency == 0 || median < latency))
			latency = median;
		bandwidth = MAX(bandwidth, json_number_value(json_object_get(row, "bytes_per_second")));
	}
	if (link)
		doctor_find(check, VERDICT_OK, NULL,
			    "Send, Write and Read work on %s: %.1f us, %.1f GB/s", link, latency,
			    bandwidth / 1e9);
	else
		doctor_find(check, VERDICT_FAILED, NULL, "the test printed no result: %.200s", printed);
	json_decref(rows);
}

/* `if_unconnected` is the verdict when the server starts but the test fails. */
static void try_loopback(const char *check, enum trial trial, const char *link,
			 enum verdict if_unconnected, const char *advice)
{
	struct child server, client;
	char port[8];

	start(&server, trial,
	      WORDS("roi", "bench", "--link", link, "--listen", LOOPBACK, "--port", "0"));
	if (!read_output(&server, true) || sscanf(server.output, "Serving on port %5[0-9]", port) != 1)
		doctor_find(check, VERDICT_FAILED, advice, "%s", complaint_of(&server));
	else if (!run(&client, trial,
		      WORDS("roi", "bench", "--link", link, "--json", "--time-ms", "20", "--port", port,
			    LOOPBACK)))
		doctor_find(check, if_unconnected, advice, "%s", complaint_of(&client));
	else
		report_figures(check, client.output);
	kill(server.pid, SIGKILL);
	reap(&server);
}

static void check_tls(void)
{
	if (doctor_setting("tls-names"))
		try_loopback("tls", TRIAL_TLS, "tcp", VERDICT_WARNING,
			     "This host called itself, which also fails if --tls-names leaves it out.");
	else if (doctor_setting("tls-ca") || doctor_setting("tls-cert") || doctor_setting("tls-key"))
		try_loopback(
			"tls", TRIAL_TLS, "tcp", VERDICT_FAILED,
			"--tls-cert must be current, come from --tls-ca, match --tls-key and hold an "
			"address of this host.");
}

/* Another check says why one is not. */
static bool is_to_be_tried(const char *link)
{
	if (!strcmp(link, "sctp"))
		return !why_no_module(SCTP_MODULE);
	return strcmp(link, "shm") != 0 ? strcmp(link, "auto") != 0 : has_memory_files();
}

void check_links(void)
{
	for (const char *at = setting_named("link")->words; *at; at += *at == '|') {
		char check[NAME_SIZE];
		const char *link = check + strlen("link-");
		size_t length = strcspn(at, "|");

		snprintf(check, sizeof(check), "link-%.*s", (int)length, at);
		if (is_to_be_tried(link))
			try_loopback(check, TRIAL_PLAIN, link, VERDICT_FAILED,
				     "If loopback is down, `ip link set lo up` mends it. `roi bench "
				     "--log debug` shows more.");
		at += length;
	}
	check_tls();
}

static void check_library(const char *check, const char *file, const char *advice)
{
	void *library = dlopen(file, RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);

	if (library)
		doctor_find(check, VERDICT_OK, NULL, "%s loads", file);
	else
		doctor_find(check, VERDICT_WARNING, advice, "%s", dlerror());
}

void check_modules(void)
{
	for (const struct optional_module *module = optional_modules; module->file; module++) {
		const char *absence = why_no_module(module->file);

		if (absence)
			doctor_find(module->name, VERDICT_NOTE, NULL, "%s", absence);
	}
}

void check_stock_libraries(void)
{
	bool can_list = program_exists("ibv_devices");
	struct child child;

	check_library("libibverbs", "libibverbs.so.1", "Verbs programs need it: install libibverbs1.");
	check_library("librdmacm", "librdmacm.so.1", "rdma_cm programs need it: install librdmacm1.");
	if (!run(&child, TRIAL_PLAIN, WORDS("roi", "run", can_list ? "ibv_devices" : "true")) ||
	    (can_list ? !strstr(child.output, "roi0") : child.length > 0))
		doctor_find("preload", VERDICT_FAILED,
			    "Install roi again, with its bin and lib together.",
			    "`roi run` gives a program no device: %s", complaint_of(&child));
	else
		doctor_find("preload", VERDICT_OK, NULL, "%s",
			    can_list ? "the stock ibv_devices sees roi0"
				     : "`roi run` loads its library");
}

void check_peer(const char *host, uint16_t port_number)
{
	const char *timeout = doctor_setting("connect-timeout-ms");
	char advice[ADVICE_SIZE], port[8];
	struct child client;

	snprintf(port, sizeof(port), "%u", port_number);

	if (run(&client, TRIAL_REMOTE,
		WORDS("roi", "bench", "--json", "--time-ms", "50", "--connect-timeout-ms",
		      timeout ? timeout : "5000", "--port", port, "--", host))) {
		report_figures("host", client.output);
		return;
	}
	snprintf(advice, sizeof(advice),
		 "Run `roi bench --port %s` there, with the same settings, and let that port through "
		 "any firewall between.",
		 port);
	doctor_find("host", VERDICT_FAILED, advice, "%s", complaint_of(&client));
}
