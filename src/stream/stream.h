/* Reliable byte streams. One may stand on another, as TLS on TCP, and its holder sees only the top.
 *
 * No call blocks, raises a signal or keeps a pointer into the caller's memory. The holder serialises
 * all calls on one stream. */
#pragma once

#include "base/address.h"
#include "base/loop.h"

#include <roi/status.h>
#include <sys/uio.h>

/* What calls return in place of 0 or a count. */
enum { STREAM_AGAIN = -1, STREAM_FAILED = -2 };

enum stream_write_flags {
	/* What is written next should start a new segment of the transport. */
	STREAM_END_SEGMENT = 1 << 0,
};

struct stream;

struct stream_ops {
	/* Advances start-up, and returns 0 once bytes may move. It waits as `read` does. */
	int (*open)(struct stream *stream);

	/* 0 means that the peer has ended its direction. A short count means that nothing more has
	 * arrived, unless `has_input` is set. After a failure it still gives what had arrived. */
	ssize_t (*read)(struct stream *stream, const struct iovec *iov, int count);
	/* A short count means that there is no more room. The next write must go on from there, since
	 * the first byte that was not counted may have been read. */
	ssize_t (*write)(struct stream *stream, const struct iovec *iov, int count, unsigned flags);

	/* Called when `fd` has events, when `deadline` passes and when the watcher is kicked. It may be
	 * NULL. */
	void (*on_event)(struct stream *stream, uint32_t events, uint64_t now);
	/* Called about once a second after traffic, until it returns false. It fails the stream if the
	 * peer's host has stopped answering. */
	bool (*check_health)(struct stream *stream, uint64_t now);

	/* The most bytes that the transport now puts in one segment. */
	uint32_t (*segment_size)(struct stream *stream);
	/* Whether the peer's host has all that was written. */
	bool (*delivered)(struct stream *stream);

	/* Ends this direction, and returns 0 once that is done. It waits as `write` does. */
	int (*shut)(struct stream *stream);
	/* Frees the stream. With `discard`, what the peer has not yet got is dropped. */
	void (*close)(struct stream *stream, bool discard);
};

struct stream {
	const struct stream_ops *ops;
	/* Where the holder keeps the actor that watches `fd`, or NULL. A stream ends that watch before
	 * it closes the descriptor. */
	struct actor *const *watcher;
	/* Set by the holder, for `check_health`: how long the peer's host may owe an answer. 0 is the
	 * peer-timeout setting. */
	uint32_t silence_limit_ms;

	/* What the holder should wait for; any call may change them. */
	int fd;		       /* or -1 */
	uint32_t read_events;  /* always */
	uint32_t write_events; /* besides, after a write that fell short */
	uint64_t deadline;     /* or 0 */
	bool has_input;	       /* bytes wait above the kernel, so `fd` will not show them */

	/* Once it is open. */
	union address local, peer;
	bool within_host;
	uint64_t silence;	   /* for which `check_health` has seen an answer owed */
	const char *peer_identity; /* if proven; the stream then guards its bytes' integrity too */

	/* After STREAM_FAILED. */
	int error; /* an errno */
	const char
		*reason; /* better words than the errno's, or NULL; they last as long as the stream */
};

/* Where a stream goes. */
struct stream_route {
	roi_zone zone;
	union address local; /* may be no address, a wildcard, or without a port */
	union address peer;
	uint8_t traffic_class;
	bool any_port_will_do;	  /* if that of `local` cannot be had */
	uint32_t interface_index; /* or 0 for the route's */
};

/* These two build the stack of streams that the settings ask for. It is not yet open. */

/* Fails only for a local cause; what the network says comes from `open`. */
roi_status stream_dial(const struct stream_route *route, struct stream **stream);

/* Takes a connection from a listening port (stream/tcp.h). NULL with errno: EAGAIN if none waits. */
struct stream *stream_accept(int listener);

/* Names the failure. */
const char *stream_failure_text(const struct stream *stream);

/* For implementations: ends the holder's watch on `fd`, and closes it. */
void stream_close_fd(struct stream *stream);
