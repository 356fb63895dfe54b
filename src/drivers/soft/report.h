/* The process's totals, and telling of them as it ends: in the log, in the file of the report setting,
 * and in a cluster's ledger. */
#pragma once

#include "base/guest/leaving.h"
#include "base/monitor.h"
#include "drivers/soft/queues/qp.h"

void report_start(void);

/* At each opening of a device. The files are opened now, while the program still has its directory and
 * its rights. It does not fail for want of them. */
void report_open(void);

leaving_step report_write;

/* It takes no lock, so that a monitor does not disturb the data path. */
struct totals qp_totals(const struct qp *qp);

/* These two are called with the control lock held. */

/* For a queue pair that is being destroyed. */
void report_keep_totals(const struct qp *qp);

/* Gives each device's name and the totals that no report has had, and returns the number of devices. */
uint32_t report_unreported(struct monitor_device devices[MAX_NICS]);
