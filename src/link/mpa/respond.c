/* The responder's part of MPA's start-up: the Request comes, and the Reply goes (RFC 5044, 7.1.2). */
#include "link/mpa/mpa.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/settings.h"

static struct mpa_frame compose_reply(struct mpa_link *mpa, const struct link_offer *offer)
{
	const struct mpa_frame *request = &mpa_startup_of(mpa)->frame;
	struct mpa_frame reply = startup_compose_reply(mpa->startup, offer);

	reply.flags = request->flags & (MPA_CRC | MPA_ENHANCED);
	reply.revision = request->revision;
	if (mpa_wants_crc(mpa->stream))
		reply.flags |= MPA_CRC;
	if (mpa->link.extended)
		reply.flags |= MPA_ROI_CONSENT | MPA_ROI_TRUNKS;
	else if (settings()->markers)
		reply.flags |= MPA_MARKERS;
	return reply;
}

static void reject(struct mpa_link *mpa, const struct link_offer *offer)
{
	static const struct link_offer nothing;
	struct mpa_frame reply = compose_reply(mpa, offer ? offer : &nothing);

	reply.flags |= MPA_REJECTED;
	mpa_queue_frame(mpa, MPA_REPLY, &reply);
	mpa_flush(&mpa->link);
	startup_enter(mpa->startup, PHASE_FAILED);
}

static void accept_request(struct mpa_link *mpa, const struct link_offer *offer)
{
	struct mpa_frame reply = compose_reply(mpa, offer);

	mpa_queue_frame(mpa, MPA_REPLY, &reply);
	mpa_set_framing(mpa, reply.flags, mpa_startup_of(mpa)->frame.flags);
	mpa_flush(&mpa->link);
	startup_enter(mpa->startup, reply.peer_to_peer	 ? PHASE_RTR
				    : mpa->link.extended ? PHASE_HELLO
							 : PHASE_FLUSH);
}

void mpa_answer(struct link *link, const struct link_offer *offer, bool accept)
{
	struct mpa_link *mpa = mpa_of(link);
	int room = MPA_MAX_PRIVATE_DATA - (link->peer_offer->has_depths ? MPA_ENHANCED_SIZE : 0);

	if (startup_phase(mpa->startup) != PHASE_ANSWER)
		return;
	if (link->is_carrier) {
		mpa->startup->offer = *offer;
		mpa_answer_hello(mpa, accept);
	} else if (offer && offer->private_length > room) {
		reject(mpa, NULL);
		mpa_fail(mpa, ROI_LIMIT, TERM_NONE, "%u bytes of private data; the most is %d",
			 offer->private_length, room);
	} else if (accept && offer) {
		accept_request(mpa, offer);
	} else {
		reject(mpa, offer);
		mpa_fail(mpa, ROI_REJECTED, TERM_NONE, "rejected %s",
			 address_text(&mpa->link.peer).text);
	}
	mpa_publish(mpa);
	/* The next step may need nothing from the peer. */
	if (accept && mpa->startup->phase != PHASE_RTR && mpa->startup->phase != PHASE_HELLO)
		link->deadline = clock_now();
}

/* Between roi ends the Request asks nothing of the program, and is answered at once. The owner is
 * asked once the hello has come. */
void mpa_await_request(struct mpa_link *mpa)
{
	static const struct link_offer nothing;
	const struct mpa_frame *frame = &mpa_startup_of(mpa)->frame;
	struct link *link = &mpa->link;
	enum frame_state state = mpa_read_frame(mpa, MPA_REQUEST);

	if (state == FRAME_CUT_OFF)
		mpa_abandon_cut_off(mpa, "before its MPA Request was complete");
	if (state != FRAME_WHOLE)
		return;
	startup_take_offer(mpa->startup, frame, frame->flags & MPA_ENHANCED);
	link->extended = link->is_carrier =
		mpa->startup->extend && (frame->flags & MPA_ROI_MASK) == MPA_ROI_OFFER;
	if (link->extended && !(frame->flags & MPA_ROI_TRUNKS)) {
		reject(mpa, NULL);
		startup_refuse_first_release(mpa->startup);
	} else if (mpa_misses_shm(mpa, link->extended)) {
		log_warn("%s", link->failure->cause);
		reject(mpa, NULL);
	} else if (link->extended) {
		accept_request(mpa, &nothing);
	} else {
		startup_enter(mpa->startup, PHASE_ANSWER);
	}
}

void mpa_watch_requester(struct mpa_link *mpa)
{
	uint8_t byte;
	ssize_t got = mpa->stream->ops->read(mpa->stream, &(struct iovec){&byte, 1}, 1);

	if (got > 0)
		startup_abandon(mpa->startup, ROI_PROTOCOL_ERROR, TERM_NONE,
				"%s sent data before our MPA Reply",
				address_text(&mpa->link.peer).text);
	else if (got != STREAM_AGAIN)
		mpa_abandon_cut_off(mpa, "before its request was answered");
}

void mpa_await_rtr(struct mpa_link *mpa)
{
	bool marked;

	if (startup_await_rtr(mpa->startup, &marked))
		startup_enter(mpa->startup, mpa->link.extended ? PHASE_HELLO : PHASE_FLUSH);
}
