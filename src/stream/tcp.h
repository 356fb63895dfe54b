/* TCP: local ports, and the stream at the bottom of every stack. Descriptors are owned (base/fd.h). */
#pragma once

#include "stream/stream.h"

#ifndef TCP_RTO_MAX_MS
#define TCP_RTO_MAX_MS 44 /* since Linux 6.15 */
#endif

enum tcp_bind_flags {
	TCP_BIND_V6_ONLY = 1 << 0,
	TCP_BIND_SHARED = 1 << 1, /* others that say so, and do not listen, may bind it too */
	TCP_BIND_STRICT = 1 << 2, /* any other socket is an obstacle, old connections too */
};

/* Reserves `*address`, filling in the port if that is 0. Connections that an earlier listener left
 * behind are no obstacle. */
roi_status tcp_bind(roi_zone zone, union address *address, unsigned flags, int *fd);

/* As under gVisor. Every port is then bound as shared, and a clash shows only when it listens. */
bool tcp_reuse_is_fixed_at_bind(void);

/* Accepted connections inherit the traffic class. */
roi_status tcp_listen(int fd, const union address *address, uint8_t traffic_class);

/* 0 leaves the socket as it is. */
void tcp_set_traffic_class(int fd, uint8_t traffic_class);

/* Bytes that wait for the path. For any stream that stands on TCP. */
uint32_t tcp_unsent(const struct stream *stream);

/* So that a short message does not wait behind megabytes. For any stream that stands on TCP. */
void tcp_keep_queues_short(const struct stream *stream);

/* Lets tcp_dial() use a reserved port, which the caller closes afterwards. */
void tcp_lend_port(int fd);

/* As stream_dial() and stream_accept(). */
roi_status tcp_dial(const struct stream_route *route, struct stream **stream);
struct stream *tcp_accept(int listener);

/* A stream that reads what it writes. */
roi_status tcp_dial_self(struct stream **stream);

/* Takes over a non-blocking socket that is connected or connecting, or whose connect() gave `error`.
 * NULL if out of memory, and then the socket is closed. */
struct stream *tcp_stream_create(int fd, int error);

/* For an option that is an int, and that the kernel may refuse with no harm. */
static inline void tcp_set_option(int fd, int level, int name, int value)
{
	setsockopt(fd, level, name, &value, sizeof value);
}
