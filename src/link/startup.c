#include "link/startup.h"

#include "base/clock.h"
#include "wire/hello.h"

#include <string.h>

#define FIRST_REDIAL_PAUSE MILLISECOND
#define LONGEST_REDIAL_PAUSE (100 * MILLISECOND)

uint64_t startup_next_pause(uint64_t last)
{
	return MIN(MAX(2 * last, FIRST_REDIAL_PAUSE), LONGEST_REDIAL_PAUSE);
}

void startup_take_offer(struct link *link, const struct mpa_frame *frame, bool enhanced)
{
	struct link_offer *offer = &link->peer_offer;

	offer->has_depths = enhanced;
	offer->ird = frame->ird;
	offer->ord = frame->ord;
	offer->rnr_retry = HELLO_RNR_FOREVER;
	offer->private_length = frame->private_length;
	memcpy(offer->private_data, frame->private_data, frame->private_length);
}

uint8_t startup_choose_rtr(uint8_t offered)
{
	return offered ? offered & (uint8_t)-offered : RTR_WRITE;
}

struct mpa_frame startup_compose_reply(struct link *link, const struct link_offer *ours, uint8_t rtr)
{
	const struct link_offer *request = &link->peer_offer;
	struct mpa_frame reply = {
		.peer_to_peer = rtr != 0,
		.rtr = rtr,
		.ird = rtr == RTR_READ && !ours->ird ? 1 : ours->ird,
		.ord = request->has_depths ? MIN(ours->ord, request->ird) : ours->ord,
		.private_length = ours->private_length,
		.private_data = ours->private_data,
	};

	link->ird = reply.ird;
	link->ord = reply.ord;
	if (request->ord == MPA_DEPTH_UNSTATED)
		reply.ird = MPA_DEPTH_UNSTATED;
	if (request->ird == MPA_DEPTH_UNSTATED)
		reply.ord = MPA_DEPTH_UNSTATED;
	return reply;
}

bool startup_adopt_depths(struct link *link, const struct link_offer *ours)
{
	const struct link_offer *theirs = &link->peer_offer;

	link->ird = ours->ird;
	link->ord = ours->ord;
	if (!theirs->has_depths)
		return true;
	link->ord = MIN(ours->ord, theirs->ird);
	if (theirs->ord == MPA_DEPTH_UNSTATED)
		return true;
	link->ird = MAX(ours->ird, theirs->ord);
	return theirs->ord <= LINK_MAX_READ_DEPTH;
}

static bool is_whole(const struct segment *segment, enum rdmap_opcode opcode)
{
	return (segment->ulp & (RDMAP_VERSION_MASK | RDMAP_OPCODE_MASK)) ==
		       (RDMAP_VERSION_1 | opcode) &&
	       segment->flags & SEGMENT_LAST;
}

bool startup_is_first_on(const struct segment *segment, enum ddp_queue queue, enum rdmap_opcode opcode)
{
	return is_whole(segment, opcode) && !(segment->flags & SEGMENT_TAGGED) &&
	       segment->queue == queue && segment->msn == 1 && segment->message_offset == 0;
}

const char *startup_termination(const struct arrival *arrival)
{
	struct terminate terminate;

	if (!startup_is_first_on(&arrival->segment, QUEUE_TERMINATE, RDMAP_TERMINATE))
		return NULL;
	return terminate_decode(arrival->payload, arrival->segment.length, &terminate)
		       ? term_text(terminate.term)
		       : "no cause given";
}

uint8_t startup_rtr_form(const struct arrival *arrival, struct read_request *request)
{
	const struct segment *segment = &arrival->segment;

	if (startup_is_first_on(segment, QUEUE_READ, RDMAP_READ_REQUEST) &&
	    segment->length == RDMAP_READ_REQUEST_SIZE) {
		read_request_decode(arrival->payload, request);
		return request->length ? 0 : RTR_READ;
	}
	if (segment->length)
		return 0;
	if (startup_is_first_on(segment, QUEUE_SEND, RDMAP_SEND))
		return RTR_SEND;
	return segment->flags & SEGMENT_TAGGED && is_whole(segment, RDMAP_WRITE) ? RTR_WRITE : 0;
}
