/* Answers `roi top`, on the control thread. base/monitor.h has the protocol. */
#pragma once

#include "base/monitor.h"

void monitor_start(resource_counter *count_resources);

/* Listens from now on, if it can: a program does not fail for being unseen. */
void monitor_listen(void);
