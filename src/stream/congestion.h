/* Which congestion control a TCP connection gets: Reno inside a host, and else the host's own. */
#pragma once

#include <stdbool.h>

/* For a socket that has yet to connect or listen. */
void congestion_defer(int fd);

/* For the connection that comes of it. */
void congestion_settle(int fd, bool within_host);
