/* A stream that survives the loss of the one below it. Each end keeps what the other has not yet taken,
 * and on a new path both go on from there, so nothing is lost or repeated. */
#pragma once

#include "stream/stream.h"
#include "wire/resume.h"

struct resume_agreement {
	struct resume_terms own, peer;
	bool is_arbiter; /* one end numbers the paths, which settles calls that cross */
	roi_zone zone;
	uint8_t traffic_class;
};

/* Stands on an open stream, which it takes over on success. `early` holds what has been read from it
 * already. NULL if out of memory. */
struct stream *resume_wrap(struct stream *lower, const struct resume_agreement *agreement,
			   const uint8_t *early, size_t early_length);

/* Gives an incoming stream to the one that its call names, whose holder is then kicked. NULL, or why
 * the call is refused; the stream then stays with the caller. Any thread may call. */
const char *resume_take_call(struct stream *lower, const uint8_t *call, size_t length);
