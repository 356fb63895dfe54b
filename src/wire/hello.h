/* The hello with which each roi end closes the start-up of a connection or a channel. See docs/wire.md.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
	HELLO_VERSION = 2,
	HELLO_MAX_SIZE = 1024,
	HELLO_MAX_VALUE = 256, /* of the options that this release sends, but for private data */
	HELLO_RNR_FOREVER = 7,
};

/* An option's value. It is absent if `bytes` is NULL. */
struct hello_value {
	const uint8_t *bytes;
	size_t length;
};

/* What InfiniBand's REQ and REP say of their sender, besides `rnr_retry`. */
struct hello_end {
	bool is_given;
	uint8_t retry_count, traffic_class; /* the initiator's, for both ends to use */
	uint32_t qp_number;
	uint8_t hints;
};

struct hello {
	uint16_t version;
	uint32_t features; /* none is assigned */
	uint8_t rnr_retry;
	struct hello_end end;
	uint16_t pkey;			/* absent if 0 */
	uint16_t chunk_size;		/* over SCTP; absent if 0 */
	struct hello_value shm;		/* the shared-memory link's own */
	struct hello_value paths, lane; /* see wire/trunk.h */
	/* Of a channel. */
	uint16_t ird, ord, port;
	struct hello_value private_data;
	struct hello_value refusal; /* why the sender cannot go on: untrusted text */
};

/* Returns the length written, at most HELLO_MAX_SIZE. */
size_t hello_encode(uint8_t *bytes, const struct hello *hello);

/* False if it is malformed. Unknown options are skipped, and values stay in `bytes`. */
bool hello_decode(const uint8_t *bytes, size_t length, struct hello *hello);
