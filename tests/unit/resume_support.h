/* A resuming stream on paths in memory, whose peer the test plays. The peer has no address, so a search
 * dials nothing, and a new path comes only from resume_call(). */
#ifndef ROI_TESTS_RESUME_SUPPORT_H
#define ROI_TESTS_RESUME_SUPPORT_H

#include "stream/resume.h"
#include "wire/bytes.h"

#include "memory_stream.h"

struct path {
	struct channel in, out;
};

static inline struct stream *path_open(struct path *path)
{
	*path = (struct path){channel_create(), channel_create()};
	return memory_stream_create(&path->in, &path->out, 536);
}

static inline void path_free(struct path *path)
{
	free(path->in.bytes);
	free(path->out.bytes);
}

static inline void path_put(struct path *path, struct record record)
{
	record_encode(channel_extend(&path->in, RECORD_HEADER), &record);
}

/* The stream's name and both proofs are zeros. */
static inline struct stream *resume_on(struct path *path, bool is_arbiter, const uint8_t *early,
				       size_t early_length)
{
	return resume_wrap(path_open(path), &(struct resume_agreement){.is_arbiter = is_arbiter}, early,
			   early_length);
}

/* False if the call is refused. */
static inline bool resume_call(struct path *path, uint32_t epoch)
{
	struct stream *stream = path_open(path);
	uint8_t call[RESUME_CALL_SIZE] = {0};

	put_be32(call + RESUME_ID_SIZE, epoch);
	if (!resume_take_call(stream, call, sizeof call))
		return true;
	stream->ops->close(stream, true);
	return false;
}

static inline void path_put_switch(struct path *path, uint32_t received)
{
	enum { BODY = RECORD_SWITCH_SIZE - RECORD_HEADER };

	path_put(path, (struct record){RECORD_SWITCH, BODY, received});
	memset(channel_extend(&path->in, BODY), 0, BODY);
}

#endif
