/* The steps of MPA's start-up (RFC 5044, 7.1), and the initiator's Request, with redialling. */
#include "link/mpa/mpa.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/settings.h"
#include "stream/tls.h"

#include <errno.h>
#include <string.h>

/* siw and some adapters drop a connection that brings more. */
enum { PORTABLE_PRIVATE_DATA = 252 };

#define CROWDED_PAUSE (10 * MILLISECOND)

/* RFC 5044, 7.1.2, rules 2, 3, 5 and 9. */
static void refuse_frame(struct mpa_link *mpa, enum mpa_kind kind, enum mpa_verdict verdict)
{
	const struct mpa_frame *frame = &mpa_startup_of(mpa)->frame;
	const char *name = kind == MPA_REQUEST ? "Request" : "Reply";

	if (verdict == MPA_BAD_KEY &&
	    tls_is_spoken(mpa_startup_of(mpa)->frame_bytes, mpa_startup_of(mpa)->frame_length))
		startup_abandon(mpa->startup, ROI_DENIED, TERM_NONE,
				"%s speaks TLS, and this end has no certificate (see tls-cert)",
				startup_peer(mpa->startup).text);
	else if (verdict == MPA_BAD_KEY)
		startup_abandon(mpa->startup, ROI_PROTOCOL_ERROR, TERM_NONE,
				"%s does not speak iWARP: it sent something other than an MPA %s",
				startup_peer(mpa->startup).text, name);
	else if (verdict == MPA_BAD_REVISION)
		startup_abandon(mpa->startup, ROI_PROTOCOL_ERROR, TERM_NONE,
				"%s sent an MPA %s of revision %u; only 1 and 2 are known",
				startup_peer(mpa->startup).text, name, frame->revision);
	else
		startup_abandon(mpa->startup, ROI_PROTOCOL_ERROR, TERM_NONE,
				"%s sent an MPA %s with an impossible private data length, %u",
				startup_peer(mpa->startup).text, name, frame->private_length);
}

enum frame_state mpa_read_frame(struct mpa_link *mpa, enum mpa_kind kind)
{
	struct mpa_startup *own = mpa_startup_of(mpa);

	for (;;) {
		size_t size, length = own->frame_length;
		enum mpa_verdict verdict =
			mpa_decode(own->frame_bytes, length, kind, &own->frame, &size);

		if (verdict == MPA_WHOLE)
			return FRAME_WHOLE;
		if (verdict != MPA_PARTIAL) {
			refuse_frame(mpa, kind, verdict);
			return FRAME_BAD;
		}

		struct iovec rest = {own->frame_bytes + length, size - length};
		ssize_t got = mpa->stream->ops->read(mpa->stream, &rest, 1);

		if (got <= 0)
			return got == STREAM_AGAIN ? FRAME_PENDING : FRAME_CUT_OFF;
		own->frame_length += (uint16_t)got;
	}
}

void mpa_abandon_cut_off(struct mpa_link *mpa, const char *when)
{
	const char *why = mpa->stream->error ? stream_failure_text(mpa->stream) : "closed by the peer";

	if (mpa->stream->error == EACCES)
		startup_abandon(mpa->startup, ROI_DENIED, TERM_NONE,
				"the TLS handshake with %s failed: %s", startup_peer(mpa->startup).text,
				why);
	else
		startup_abandon(mpa->startup, ROI_CONNECTION_LOST, TERM_NONE,
				"the connection with %s ended %s: %s", startup_peer(mpa->startup).text,
				when, why);
}

bool mpa_wants_crc(const struct stream *stream)
{
	if (settings()->crc != TRISTATE_AUTO)
		return settings()->crc == TRISTATE_ON;
	return !stream->within_host && !stream->peer_identity;
}

/* A CRC is used if either end asks, and markers toward an end that asks (RFC 5044, 7.1.1). */
void mpa_set_framing(struct mpa_link *mpa, uint8_t our_flags, uint8_t peer_flags)
{
	bool crc = (our_flags | peer_flags) & MPA_CRC;

	mpa->in.flow = (struct fpdu_flow){.crc = crc, .markers = our_flags & MPA_MARKERS};
	mpa->out.flow = (struct fpdu_flow){.crc = crc, .markers = peer_flags & MPA_MARKERS};
	mpa->out.run_flow = mpa->out.flow;
	mpa->out.segment_size = mpa->stream->ops->segment_size(mpa->stream);
}

/* The initiator. */

static uint8_t request_flags(const struct mpa_link *mpa)
{
	return (uint8_t)((mpa_wants_crc(mpa->stream) ? MPA_CRC : 0) |
			 (settings()->markers ? MPA_MARKERS : 0) |
			 (mpa_startup_of(mpa)->revision == 2 ? MPA_ENHANCED : 0) |
			 (mpa->startup->extend ? MPA_ROI_OFFER | MPA_ROI_TRUNKS : 0));
}

static void send_request(struct mpa_link *mpa)
{
	struct mpa_frame request = startup_compose_request(mpa->startup);

	request.flags = request_flags(mpa);
	request.revision = mpa_startup_of(mpa)->revision;
	if (mpa_misses_shm(mpa, mpa->startup->extend))
		return;
	mpa_queue_frame(mpa, MPA_REQUEST, &request);
	startup_enter(mpa->startup, PHASE_REPLY);
}

static void redial_after(struct mpa_link *mpa, uint64_t pause)
{
	mpa_drop_stream(mpa, true);
	mpa->timer = clock_now() + pause;
	startup_enter(mpa->startup, PHASE_DIAL);
}

static void redial(struct mpa_link *mpa)
{
	struct stream *stream;

	if (clock_now() < mpa->timer)
		return;

	roi_status status = stream_dial(&mpa_startup_of(mpa)->route, &stream);

	if (status)
		startup_abandon(mpa->startup, status, TERM_NONE, "%s", error_message());
	else
		mpa_set_stream(mpa, stream);
}

static void abandon_unanswered(struct mpa_link *mpa)
{
	bool is_long = mpa->startup->offer.private_length > PORTABLE_PRIVATE_DATA;

	startup_abandon(mpa->startup, ROI_CONNECTION_LOST, TERM_NONE,
			"%s closed the connection without answering%s", startup_peer(mpa->startup).text,
			is_long ? "; some iWARP devices take no more than 252 bytes of private data"
				: "; it may be out of descriptors, or not use that interface");
}

/* A responder just closes if it dislikes a reserved flag, or knows only revision 1
 * (RFC 6581, 10). */
static void fall_back(struct mpa_link *mpa)
{
	struct mpa_startup *own = mpa_startup_of(mpa);

	if (settings()->link == LINK_SHM || mpa->startup->offer.knows_peer_is_roi ||
	    (!mpa->startup->extend && own->revision == 1)) {
		abandon_unanswered(mpa);
		return;
	}
	if (!mpa->startup->extend)
		own->revision = 1;
	mpa->startup->extend = false;
	own->fell_back = true;
	log_info("%s closed the connection without answering; trying plain MPA revision %u",
		 startup_peer(mpa->startup).text, own->revision);
	redial_after(mpa, 0);
}

static void take_refusal(struct mpa_link *mpa)
{
	uint64_t pause = startup_next_pause(mpa->startup);

	if (mpa_startup_of(mpa)->fell_back)
		abandon_unanswered(mpa);
	else if (pause)
		redial_after(mpa, pause);
	else
		startup_abandon(mpa->startup, ROI_REFUSED, TERM_NONE, "nothing listens for TCP at %s",
				startup_peer(mpa->startup).text);
}

static bool was_closed_by_peer(const struct stream *stream)
{
	return !stream->error || stream->error == ECONNRESET || stream->error == EPIPE;
}

static void fail_to_open(struct mpa_link *mpa)
{
	const struct stream *stream = mpa->stream;

	if (!mpa->startup->initiator)
		mpa_abandon_cut_off(mpa, "as it opened");
	else if (stream->error == ECONNREFUSED)
		take_refusal(mpa);
	else if (was_closed_by_peer(stream))
		fall_back(mpa);
	else
		startup_abandon(mpa->startup, status_from_errno(stream->error), TERM_NONE,
				"cannot connect to %s: %s", startup_peer(mpa->startup).text,
				stream_failure_text(stream));
}

/* Dialling a free local port can pick that very port as the source. */
static bool met_itself(const struct stream *stream)
{
	return address_port(&stream->peer) && address_equal(&stream->local, &stream->peer);
}

static void open_loop(struct mpa_link *mpa)
{
	struct link *link = &mpa->link;

	link->extended = true;
	link->ird = link->ord = link->peer_offer->ird = link->peer_offer->ord = LINK_MAX_READ_DEPTH;
	link->peer_offer->has_depths = true;
	link->peer_offer->rnr_retry = HELLO_RNR_FOREVER;
	startup_enter(mpa->startup, PHASE_FLUSH);
}

static void open_stream(struct mpa_link *mpa)
{
	struct stream *stream = mpa->stream;
	int result = stream->ops->open(stream);

	if (result == STREAM_FAILED)
		fail_to_open(mpa);
	else /* It shows that the host has answered, while TLS may still wait for the program. */
		mpa->link.local = stream->local;
	if (result != 0)
		return;
	mpa->link.peer = stream->peer;
	mpa->link.peer_identity = stream->peer_identity;
	if (mpa_startup_of(mpa)->loop)
		open_loop(mpa);
	else if (!mpa->startup->initiator)
		startup_enter(mpa->startup, PHASE_REQUEST);
	else if (met_itself(stream))
		take_refusal(mpa);
	else
		send_request(mpa);
}

static void take_acceptance(struct mpa_link *mpa, const struct mpa_frame *reply)
{
	struct link *link = &mpa->link;

	mpa_set_framing(mpa, request_flags(mpa), reply->flags);
	if (mpa_misses_shm(mpa, link->extended) || !startup_take_acceptance(mpa->startup))
		return;
	mpa->in.rtr_response_due = mpa->startup->rtr == RTR_READ;
	if (link->extended)
		mpa_send_first_hello(mpa);
	else
		startup_enter(mpa->startup,
			      mpa->in.rtr_response_due ? PHASE_RTR_RESPONSE : PHASE_FLUSH);
}

static void await_reply(struct mpa_link *mpa)
{
	struct mpa_startup *own = mpa_startup_of(mpa);
	enum frame_state state = mpa_read_frame(mpa, MPA_REPLY);

	if (state == FRAME_CUT_OFF && !own->frame_length && was_closed_by_peer(mpa->stream))
		fall_back(mpa);
	else if (state == FRAME_CUT_OFF)
		mpa_abandon_cut_off(mpa, "before its MPA Reply was complete");
	if (state != FRAME_WHOLE)
		return;
	startup_take_offer(mpa->startup, &own->frame, own->frame.flags & MPA_ENHANCED);
	mpa->link.extended = mpa->link.is_carrier =
		mpa->startup->extend && (own->frame.flags & MPA_ROI_MASK) == MPA_ROI_CONSENT;
	if (mpa->link.extended && !(own->frame.flags & MPA_ROI_TRUNKS))
		startup_refuse_first_release(mpa->startup);
	else if (own->frame.flags & MPA_REJECTED)
		startup_abandon(mpa->startup, ROI_REJECTED, TERM_NONE, "%s rejected the connection",
				startup_peer(mpa->startup).text);
	else
		take_acceptance(mpa, &own->frame);
}

/* Our Read counts against the peer's depth until the peer has acted on it, which any byte shows. */
static void await_rtr_response(struct mpa_link *mpa)
{
	enum link_result result = mpa_await_input(mpa);

	if (result == LINK_BROKEN)
		startup_abandon_broken(mpa->startup);
	else if (result == LINK_DONE)
		startup_enter(mpa->startup, PHASE_FLUSH);
}

/* Both. */

static void await_flush(struct mpa_link *mpa)
{
	if (mpa->out.state == OUTPUT_BROKEN)
		startup_enter(mpa->startup, PHASE_FAILED);
	else if (!mpa->out.bytes)
		startup_enter(mpa->startup, PHASE_READY);
}

static void (*const steps[PHASE_READY])(struct mpa_link *mpa) = {
	[PHASE_DIAL] = redial,
	[PHASE_OPEN] = open_stream,
	[PHASE_REQUEST] = mpa_await_request,
	[PHASE_ANSWER] = mpa_watch_requester,
	[PHASE_REPLY] = await_reply,
	[PHASE_RTR] = mpa_await_rtr,
	[PHASE_RTR_RESPONSE] = await_rtr_response,
	[PHASE_HELLO] = mpa_await_hello,
	[PHASE_FLUSH] = await_flush,
};

/* Takes steps until one has to wait. */
static void advance(struct mpa_link *mpa)
{
	while (startup_phase(mpa->startup) < PHASE_READY) {
		enum phase phase = mpa->startup->phase;

		/* If that fails, reading finds out why. */
		mpa_flush(&mpa->link);
		steps[phase](mpa);
		/* An idle link keeps no buffer. */
		if (mpa->in.start == mpa->in.end)
			mpa_free_input(&mpa->in);
		if (mpa->startup->phase == phase || mpa->startup->phase == PHASE_ANSWER)
			break;
	}
}

static struct link *hand_over(struct mpa_link *mpa)
{
	struct link *old = &mpa->link, *link = mpa_startup_of(mpa)->successor;

	link->owner = old->owner;
	link->local = old->local;
	link->peer = old->peer;
	link->peer_identity = old->peer_identity ? strdup(old->peer_identity) : NULL;
	*link->peer_offer = *old->peer_offer;
	link->is_carrier = true;
	mpa_startup_of(mpa)->successor = NULL;
	/* The initiator knows that all has been read, and spares both ends the TIME-WAIT state. */
	mpa_drop_stream(mpa, mpa->startup->initiator);
	old->ops->destroy(old);
	return link;
}

enum link_step mpa_handshake(struct link **link)
{
	struct mpa_link *mpa = mpa_of(*link);

	advance(mpa);
	if (mpa->startup && mpa->startup->phase == PHASE_READY) {
		if (mpa_startup_of(mpa)->successor) {
			*link = hand_over(mpa);
			return LINK_STEP_READY;
		}
		mpa_become_ready(mpa);
	}
	mpa_publish(mpa);
	return startup_outcome(mpa->startup);
}
