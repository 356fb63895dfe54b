#include "drivers/soft/report.h"

#include "base/cluster.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/settings.h"
#include "drivers/soft/connect/qp_number.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/port.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Enough for every device, with every name at its longest. */
enum { NAME_ROOM = 256, LINE_SIZE = (MAX_NICS + 2) * (2 * NAME_ROOM + TOTALS * 48) };

/* Under the control lock. */
static struct {
	bool is_open, has_written;
	int file, ledger;
	/* An exec may fail, and the next report then has only what came since. */
	struct totals destroyed[MAX_NICS], reported[MAX_NICS];
	/* Not on the heap, whose lock a thread that leaves from a signal handler may hold. */
	char line[LINE_SIZE];
	size_t length;
} report;

void report_start(void)
{
	memset(&report, 0, offsetof(__typeof__(report), line));
	report.file = report.ledger = -1;
}

void report_open(void)
{
	const int flags = O_WRONLY | O_APPEND | O_CLOEXEC | O_NONBLOCK | O_NOCTTY;
	const char *path = settings()->report;

	control_lock();
	if (!report.is_open) {
		report.is_open = true;
		report.ledger = FD_OWN(open(CLUSTER_LEDGER, flags));
		if (*path && (report.file = FD_OWN(open(path, flags | O_CREAT, 0666))) < 0)
			log_warn("cannot write the report %s: %s", path, strerror(errno));
	}
	control_unlock();
}

/* Each counter is one aligned word that only grows, so any value read is one that it has had. */
__attribute__((no_sanitize("thread"))) struct totals qp_totals(const struct qp *qp)
{
	const volatile struct counters *counters = &qp->counters;

	return (struct totals){{
		[TOTAL_BYTES_SENT] = counters->bytes_sent + counters->bytes_served,
		[TOTAL_BYTES_RECEIVED] = counters->bytes_received + counters->bytes_read,
		[TOTAL_MESSAGES_SENT] = counters->messages_sent,
		[TOTAL_MESSAGES_RECEIVED] = counters->messages_received,
		[TOTAL_ERRORS] = counters->errors,
		[TOTAL_DROPPED] = counters->dropped,
		[TOTAL_DIRECT] = counters->direct,
		[TOTAL_PLACED_EARLY] = counters->placed_early,
		[TOTAL_MIGRATIONS] = counters->migrations,
	}};
}

static void add_to_its_device(const struct qp *qp, struct totals by_device[MAX_NICS])
{
	struct totals totals = qp_totals(qp);

	totals_add(&by_device[nic_index(qp->nic)], &totals);
}

void report_keep_totals(const struct qp *qp)
{
	add_to_its_device(qp, report.destroyed);
}

static void add_live(struct qp *qp, void *by_device)
{
	add_to_its_device(qp, by_device);
}

uint32_t report_unreported(struct monitor_device devices[MAX_NICS])
{
	struct totals all[MAX_NICS];
	uint32_t count = nic_count;

	memcpy(all, report.destroyed, sizeof all);
	qpn_each(add_live, all);
	for (uint32_t i = 0; i < count; i++) {
		memcpy(devices[i].name, nics[i].spec.name, sizeof devices[i].name);
		for (enum total total = 0; total < TOTALS; total++)
			devices[i].totals.of[total] = all[i].of[total] - report.reported[i].of[total];
	}
	return count;
}

static PRINTF_LIKE(1) void put(const char *format, ...)
{
	size_t room = sizeof report.line - report.length;
	va_list arguments;

	va_start(arguments, format);
	size_t length = (size_t)vsnprintf(report.line + report.length, room, format, arguments);
	va_end(arguments);
	report.length += MIN(length, room - 1);
}

static void put_text(const char *member, const char *text)
{
	char plain[NAME_ROOM];

	log_escape(plain, sizeof plain, text);
	put("\"%s\":\"", member);
	for (const char *at = plain; *at; at++)
		put("%s%c", strchr("\"\\", *at) ? "\\" : "", *at);
	put("\"");
}

static void put_totals(const struct totals *totals)
{
	for (enum total total = 0; total < TOTALS; total++)
		put(",\"%s\":%" PRIu64, total_name(total), totals->of[total]);
}

/* One write, so that the lines of many processes do not mix. */
static void write_line(const char *host, const struct totals *sum, const struct monitor_device *devices,
		       uint32_t count)
{
	report.length = 0;
	put("{");
	put_text("host", host);
	put(",\"pid\":%d,", getpid());
	put_text("program", program_invocation_short_name);
	put_totals(sum);
	put(",\"devices\":[");
	for (uint32_t i = 0; i < count; i++) {
		put("%s{", i ? "," : "");
		put_text("name", devices[i].name);
		put_totals(&devices[i].totals);
		put("}");
	}
	put("]}\n");

	ssize_t written = write(report.file, report.line, report.length);

	if (written != (ssize_t)report.length)
		log_warn("cannot write the report %s: %s", settings()->report,
			 strerror(written < 0 ? errno : ENOSPC));
}

static bool is_nothing(const struct totals *totals)
{
	return !memcmp(totals, &(struct totals){0}, sizeof *totals);
}

static void write_reports(const struct totals *sum, const struct monitor_device *devices,
			  uint32_t count)
{
	struct ledger_entry entry;

	memset(&entry, 0, sizeof entry);
	gethostname(entry.host, sizeof entry.host);
	if (report.file >= 0 && !(report.has_written && is_nothing(sum)))
		write_line(entry.host, sum, devices, count);
	report.has_written = true;
	for (uint32_t i = 0; i < count; i++) {
		memcpy(entry.device, devices[i].name, sizeof entry.device);
		entry.totals = devices[i].totals;
		totals_add(&report.reported[i], &entry.totals);
		if (report.ledger >= 0 && !is_nothing(&entry.totals) &&
		    write(report.ledger, &entry, sizeof entry) < 0)
			log_warn("cannot tell the cluster of the totals: %s", strerror(errno));
	}
}

static void log_totals(const struct totals *sum)
{
	log_info("totals: sent %" PRIu64 " messages and %" PRIu64 " bytes, received %" PRIu64
		 " messages and %" PRIu64 " bytes, %" PRIu64 " errors, %" PRIu64 " dropped, %" PRIu64
		 " copied directly",
		 sum->of[TOTAL_MESSAGES_SENT], sum->of[TOTAL_BYTES_SENT],
		 sum->of[TOTAL_MESSAGES_RECEIVED], sum->of[TOTAL_BYTES_RECEIVED], sum->of[TOTAL_ERRORS],
		 sum->of[TOTAL_DROPPED], sum->of[TOTAL_DIRECT]);
}

bool report_write(enum leaving how)
{
	struct monitor_device devices[MAX_NICS] = {0};
	struct totals sum = {0};

	if (!control_try_lock())
		return false;

	uint32_t count = report_unreported(devices);

	for (uint32_t i = 0; i < count; i++)
		totals_add(&sum, &devices[i].totals);
	if (how == LEAVING_BY_EXIT)
		log_totals(&sum);
	if (report.file >= 0 || report.ledger >= 0)
		write_reports(&sum, devices, count);
	control_unlock();
	return true;
}
