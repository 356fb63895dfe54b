/* Answers `roi top`, on the control thread. base/monitor.h has the protocol. */
#pragma once

void monitor_start(void);

/* Listens from now on, if it can: a program does not fail for being unseen. */
void monitor_listen(void);
