/* The UDP question and answer that find the TCP port behind an rdma_cm port. See docs/wire.md. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Every message has this size, so an answer is never longer than its question. */
enum { PORT_QUERY_SIZE = 16, PORT_QUERY_TOKEN_SIZE = 6 };

/* The low byte of the kernel's number for each. */
enum port_space { SPACE_IPOIB = 0x02, SPACE_TCP = 0x06, SPACE_UDP = 0x11, SPACE_IB = 0x3f };

enum port_query_kind {
	PORT_QUESTION = 1,
	PORT_NOBODY = 2,
	PORT_SAME = 3,	/* it gives no number, since NAT may have changed that */
	PORT_OTHER = 4, /* the only kind with a `port` */
};

struct port_query {
	uint8_t kind, space;
	uint16_t port;
	uint8_t token[PORT_QUERY_TOKEN_SIZE]; /* an answer repeats the question's */
};

void port_query_encode(uint8_t bytes[PORT_QUERY_SIZE], const struct port_query *query);

/* False if the bytes are not such a message. Those after PORT_QUERY_SIZE are ignored. */
bool port_query_decode(const uint8_t *bytes, size_t length, struct port_query *query);
