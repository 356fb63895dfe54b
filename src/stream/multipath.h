/* The kernel's Multipath TCP, under the multipath setting. The kernel chooses the paths. */
#pragma once

#include "base/address.h"

#include <linux/tcp.h>
#include <stddef.h>

enum { PATHS_TEXT_SIZE = 1024 };

/* -1 if the setting is off or the host gives none. The first time, the log says why. */
int multipath_socket(roi_zone zone, int family);

/* Whether both ends of a connected socket agreed to it. */
bool multipath_is_on(int fd);
void multipath_explain_absence(const union address *peer);

/* Sums the paths up as one that has heard from the peer when any of them has. It fills only what tells
 * whether the peer is answering. With no path left, `tcpi_state` is 0. False if the connection is plain
 * TCP. */
bool multipath_merge_info(int fd, struct tcp_info *merged);

/* Lists "LOCAL to PEER" for each path, and counts them. Plain TCP has one, and anything else none. */
unsigned multipath_describe(int fd, char *text, size_t size);
