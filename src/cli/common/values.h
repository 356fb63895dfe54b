/* The values of options, as people write them. A call that gives false has complained. */
#pragma once

#include <netdb.h>
#include <stdbool.h>
#include <stdint.h>

bool read_number(const char *label, const char *text, uint32_t min, uint32_t max, uint32_t *number);

/* From 1 to `max` bytes, as in 65536, 64K or 64KiB. */
bool read_size(const char *label, const char *text, uint32_t max, uint32_t *size);

struct host_port {
	char host[NI_MAXHOST];
	uint16_t port;
};

/* HOST, HOST:PORT, [IPV6] or [IPV6]:PORT, in `text`. The port may come from --port instead, in
 * `port_option`. Either may be NULL, and what neither gives stays as it is. */
bool read_host_port(const char *text, const char *port_option, uint16_t least_port,
		    struct host_port *result);
