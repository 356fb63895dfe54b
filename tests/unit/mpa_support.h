/* MPA links on streams in memory. */
#ifndef ROI_TESTS_MPA_SUPPORT_H
#define ROI_TESTS_MPA_SUPPORT_H

#include "base/clock.h"
#include "base/settings.h"
#include "link/mpa/mpa.h"

#include "memory_stream.h"
#include "seeded.h"

/* A link reads the settings as it starts, so each test may choose its own. */
static inline struct settings *configure(enum profile profile, enum tristate crc)
{
	struct settings *chosen = (struct settings *)settings();

	chosen->link = LINK_TCP;
	chosen->profile = profile;
	chosen->crc = crc;
	chosen->markers = false;
	chosen->mpa_revision = 2;
	return chosen;
}

/* Either link may be missing, and the test then plays that end. */
struct pair {
	struct channel forth, back; /* from the initiator, and to it */
	struct link *initiator, *responder;
};

static inline void pair_init(struct pair *pair)
{
	*pair = (struct pair){.forth = channel_create(), .back = channel_create()};
}

static inline void pair_free(struct pair *pair)
{
	if (pair->initiator)
		pair->initiator->ops->destroy(pair->initiator);
	if (pair->responder)
		pair->responder->ops->destroy(pair->responder);
	free(pair->forth.bytes);
	free(pair->back.bytes);
}

static inline void initiate(struct pair *pair, uint32_t segment_size, const struct link_offer *offer)
{
	pair->initiator = mpa_initiate(memory_stream_create(&pair->back, &pair->forth, segment_size),
				       &(struct stream_route){0}, false, offer, 0);
}

static inline void respond(struct pair *pair, uint32_t segment_size)
{
	pair->responder =
		mpa_respond(memory_stream_create(&pair->forth, &pair->back, segment_size), 0, false);
}

static inline enum link_step step(struct link **link)
{
	return (*link)->ops->handshake(link);
}

/* Each has what a standard peer needs, and what roi does. */
static const struct link_offer first_call = {.ird = 4, .ord = 4, .lane.word = LANE_FIRST},
			       welcome = {.ird = 4, .ord = 4, .lane.word = LANE_WELCOME};

static inline void pair_connect(struct pair *pair, uint32_t segment_size)
{
	pair_init(pair);
	initiate(pair, segment_size, &first_call);
	respond(pair, segment_size);
	assert_int_equal(step(&pair->initiator), LINK_STEP_PENDING);
	/* Between roi ends the owner is asked only once the hello has come. */
	if (step(&pair->responder) == LINK_STEP_PENDING)
		assert_int_equal(step(&pair->initiator), LINK_STEP_PENDING);
	assert_int_equal(step(&pair->responder), LINK_STEP_REQUESTED);
	pair->responder->ops->answer(pair->responder, &welcome, true);
	step(&pair->initiator);
	assert_int_equal(step(&pair->responder), LINK_STEP_READY);
	assert_int_equal(step(&pair->initiator), LINK_STEP_READY);
}

/* Twice, since a link may say LINK_AGAIN once without looking. */
static inline enum link_result receive(struct link *link, struct arrival *arrival)
{
	enum link_result result = link->ops->receive(link, arrival);

	return result == LINK_AGAIN ? link->ops->receive(link, arrival) : result;
}

static inline enum link_result send_bytes(struct link *link, const void *bytes, uint32_t length,
					  unsigned flags)
{
	struct segment segment = {.ulp = 0x43, .flags = SEGMENT_LAST, .msn = 1, .length = length};

	return link->ops->send(link, &segment, &(struct iovec){(void *)bytes, length}, 1, flags);
}

#endif
