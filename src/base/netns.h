/* Sockets in other network namespaces. The caller's thread never enters one. */
#pragma once

#include "base/settings.h"

#include <roi/status.h>

enum { NETNS_MAX = 256 };

/* Gives a reference to the namespace at `path`. One namespace has one zone while it is referred to. */
roi_status netns_open(const char *path, roi_zone *zone);

/* Takes or drops a reference. False if there is no such zone. Zone 0 needs none. */
bool netns_hold(roi_zone zone);
bool netns_drop(roi_zone zone);

/* Lists zone 0 and the open ones, and returns their number. */
uint32_t netns_list(roi_zone zones[NETNS_MAX + 1]);

/* The ports from which the kernel chooses. Where that cannot be read, as of another zone, its default.
 */
struct port_range netns_local_ports(roi_zone zone);

/* An owned (base/fd.h), non-blocking socket in `zone`, or -1 with errno. */
int netns_socket(roi_zone zone, int domain, int type, int protocol);

/* Under `--interface lo`, has the kernel give a socket nothing from another interface. That needs
 * Linux 5.7, or privilege. Another interface's addresses may rightly be reached through any, and its
 * index may change, so there the receiver checks each connection's address. */
void netns_keep_to_host(roi_zone zone, int fd);
