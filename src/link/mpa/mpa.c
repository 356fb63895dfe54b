/* An MPA link's life: ports and dialling, timers, and closing. */
#include "link/mpa/mpa.h"

#include "base/clock.h"
#include "base/netns.h"
#include "base/settings.h"
#include "base/state.h"
#include "link/shm/shm.h"
#include "link/transport.h"
#include "stream/tcp.h"
#include "wire/wide.h"

#include <errno.h>
#include <stdlib.h>

enum {
	/* Two of these, framed, make one batch. */
	STANDARD_PAYLOAD = 62 * 1024,
	PROBES = 2,
};

#define FENCE_TIME (300 * MILLISECOND)
#define FIRST_PROBE (50 * MILLISECOND)
#define LATER_PROBE (450 * MILLISECOND)
#define CLOSING_PAUSE (5 * MILLISECOND)

void mpa_set_input(struct mpa_link *mpa, enum input_state state)
{
	static const struct state states[] = {
		[INPUT_SILENT] = {"silent", TO(INPUT_OPEN) | TO(INPUT_ENDED)},
		[INPUT_OPEN] = {"open", TO(INPUT_ENDED)},
		[INPUT_ENDED] = {"ended", 0},
	};

	state_change(states, "input from port", address_port(&mpa->link.peer), mpa->in.state, state);
	mpa->in.state = (uint8_t)state;
}

void mpa_set_output(struct mpa_link *mpa, enum output_state state)
{
	static const struct state states[] = {
		[OUTPUT_OPEN] = {"open", TO(OUTPUT_FENCED) | TO(OUTPUT_BROKEN)},
		[OUTPUT_FENCED] = {"fenced", TO(OUTPUT_OPEN) | TO(OUTPUT_BROKEN)},
		[OUTPUT_BROKEN] = {"broken", 0},
	};

	state_change(states, "output to port", address_port(&mpa->link.peer), mpa->out.state, state);
	mpa->out.state = (uint8_t)state;
}

void mpa_publish(struct mpa_link *mpa)
{
	const struct stream *stream = mpa->stream;
	struct link *link = &mpa->link;
	bool wants_room = mpa->out.blocked || mpa->out.refused;

	link->fd = stream ? stream->fd : -1;
	link->events = stream ? stream->read_events | (wants_room ? stream->write_events : 0) : 0;
	link->deadline = earlier_deadline(mpa->timer, stream ? stream->deadline : 0);
	link->has_input = stream && stream->has_input;
}

void mpa_set_stream(struct mpa_link *mpa, struct stream *stream)
{
	mpa->stream = stream;
	startup_enter(mpa->startup, PHASE_OPEN);
	mpa->timer = 0;
	stream->watcher = &mpa->link.owner;
	mpa_publish(mpa);
}

void mpa_drop_stream(struct mpa_link *mpa, bool discard)
{
	if (mpa->stream)
		mpa->stream->ops->close(mpa->stream, discard);
	mpa->stream = NULL;
	mpa->link.peer_identity = NULL;
	mpa_free_input(&mpa->in);
	mpa_free_output(&mpa->out);
	mpa_free_spare(&mpa->out);
	mpa->in = (struct mpa_input){0};
	mpa->out = (struct mpa_output){0};
	mpa_publish(mpa);
}

void mpa_fail(struct mpa_link *mpa, roi_status status, enum term_code term, const char *format, ...)
{
	struct link_failure *failure = mpa->link.failure;

	failure->status = status;
	failure->term = term;
	FORMAT_INTO(failure->cause, format);
}

void mpa_fail_by_stream(struct mpa_link *mpa)
{
	mpa->link.outwaited = mpa->stream->error == ETIMEDOUT;
	mpa_fail(mpa, mpa->stream->error == EFAULT ? ROI_BAD_ADDRESS : ROI_CONNECTION_LOST, TERM_NONE,
		 "the connection failed: %s", stream_failure_text(mpa->stream));
}

static void end_startup(struct mpa_link *mpa)
{
	if (!mpa->startup)
		return;

	struct mpa_startup *own = mpa_startup_of(mpa);

	shm_abandon(own->invitation);
	if (own->successor)
		own->successor->ops->destroy(own->successor);
	free(own);
	mpa->startup = NULL;
}

/* A responder waits for the initiator's first FPDU (RFC 5044, 7.1.2, rule 4). But initiators that send
 * no ready-to-receive message, as siw, expect the other side to be able to speak first, so the wait is
 * only long enough for them to have taken the Reply. And siw as a responder can overlook an FPDU that
 * follows its Reply closely, until more bytes come, so an initiator probes a silent one. */
static void start_timer(struct mpa_link *mpa)
{
	if (mpa->in.state != INPUT_SILENT)
		return;
	if (!mpa->startup->initiator) {
		mpa_set_output(mpa, OUTPUT_FENCED);
		mpa->timer = clock_now() + FENCE_TIME;
	} else if (!mpa->startup->plain_ddp) {
		mpa->probes = PROBES;
		mpa->timer = clock_now() + FIRST_PROBE;
	}
}

void mpa_become_ready(struct mpa_link *mpa)
{
	struct link *link = &mpa->link;

	mpa->wide = link->extended;
	if (mpa->wide) {
		link->max_payload = mpa->stream->within_host ? LONGEST_FRAME : STRIPED_FRAME;
		link->max_copied = WIDE_MAX_COPIED;
		tcp_keep_queues_short(mpa->stream);
	} else {
		link->max_payload = link->max_copied = STANDARD_PAYLOAD;
		/* siw rounds its depths up, and then uses them. */
		link->ird = link->ird ? (uint16_t)round_up_power_of_two(link->ird) : 0;
		start_timer(mpa);
	}
	end_startup(mpa);
}

static void stop_timer(struct mpa_link *mpa)
{
	if (mpa->out.state == OUTPUT_FENCED) {
		/* What was queued waits for room, so that the owner comes back to flush it. */
		mpa->out.blocked |= mpa->out.bytes != NULL;
		mpa_set_output(mpa, OUTPUT_OPEN);
	}
	mpa->probes = 0;
	mpa->timer = 0;
}

void mpa_take_first_fpdu(struct mpa_link *mpa)
{
	mpa_set_input(mpa, INPUT_OPEN);
	stop_timer(mpa);
	mpa_publish(mpa);
}

static void probe(struct mpa_link *mpa, uint64_t now)
{
	const struct mpa_output *out = &mpa->out;

	mpa->timer = --mpa->probes ? now + LATER_PROBE : 0;
	if (out->bytes || out->open_messages)
		return;
	mpa_queue_message(&mpa->link, &startup_empty_write, &(struct iovec){0});
	mpa_flush(&mpa->link);
}

static void mpa_on_event(struct link *link, uint32_t events, uint64_t now)
{
	struct mpa_link *mpa = mpa_of(link);

	if (mpa->stream && mpa->stream->ops->on_event)
		mpa->stream->ops->on_event(mpa->stream, events, now);
	if (events & ~(uint32_t)EPOLLOUT)
		mpa->in.drained = false;
	mpa->out.refused = false;
	if (!mpa->startup && mpa->timer && now >= mpa->timer) {
		if (mpa->probes)
			probe(mpa, now);
		else
			stop_timer(mpa);
	}
	mpa_publish(mpa);
}

static bool mpa_set_waiting(struct link *link, bool waiting)
{
	(void)waiting;
	return mpa_has_input(mpa_of(link));
}

static bool mpa_check_health(struct link *link, uint64_t now)
{
	struct mpa_link *mpa = mpa_of(link);

	if (!mpa->stream)
		return false;
	mpa->stream->silence_limit_ms = link->silence_limit_ms;

	bool again = mpa->stream->ops->check_health(mpa->stream, now);

	link->silence = mpa->stream->silence;
	if (!mpa->wide)
		mpa->out.cuts = 0;
	mpa_free_spare(&mpa->out);
	mpa->in.drained = false;
	mpa_publish(mpa);
	return again;
}

static enum link_result end_output(struct mpa_link *mpa)
{
	enum link_result result = mpa_flush(&mpa->link);

	if (result != LINK_DONE)
		return result;

	int shut = mpa->stream->ops->shut(mpa->stream);

	mpa->out.blocked = shut == STREAM_AGAIN;
	return shut == 0 ? LINK_DONE : mpa->out.blocked ? LINK_AGAIN : LINK_BROKEN;
}

/* Closing with input unread, or still to come, resets the connection. That drops what we have not yet
 * delivered and, on some systems, what the peer has not yet read. A roi peer runs on Linux, which keeps
 * the latter. */
static enum link_result mpa_finish(struct link *link)
{
	struct mpa_link *mpa = mpa_of(link);

	if (!mpa->stream || startup_phase(mpa->startup) == PHASE_OPEN)
		return LINK_DONE;
	stop_timer(mpa);

	enum link_result output = end_output(mpa), input = mpa_discard_input(mpa);

	if (output == LINK_BROKEN || (output == LINK_DONE && input == LINK_DONE))
		return LINK_DONE;
	if (output == LINK_DONE && mpa->wide) {
		if (mpa->stream->ops->delivered(mpa->stream))
			return LINK_DONE;
		mpa->timer = clock_now() + CLOSING_PAUSE;
	}
	mpa_publish(mpa);
	if (input == LINK_DONE)
		link->events &= ~(uint32_t)EPOLLIN;
	return LINK_AGAIN;
}

static void mpa_destroy(struct link *link)
{
	struct mpa_link *mpa = mpa_of(link);

	mpa_drop_stream(mpa, mpa->wide && link->is_carrier && link->failure->status);
	end_startup(mpa);
	free(mpa);
}

static const struct link_ops mpa_ops = {
	.name = "tcp",
	.handshake = mpa_handshake,
	.answer = mpa_answer,
	.receive = mpa_receive,
	.place = mpa_place,
	.send = mpa_send,
	.flush = mpa_flush,
	.set_waiting = mpa_set_waiting,
	.on_event = mpa_on_event,
	.check_health = mpa_check_health,
	.finish = mpa_finish,
	.destroy = mpa_destroy,
};

static struct mpa_link *create(struct stream *stream, bool plain_ddp)
{
	static const struct startup_ops ops = {
		.send = mpa_queue_message, .flush = mpa_flush, .receive = mpa_receive};
	struct mpa_link *mpa = calloc(1, sizeof *mpa);
	struct mpa_startup *startup = calloc(1, sizeof *startup);

	if (!mpa || !startup) {
		free(mpa);
		free(startup);
		stream->ops->close(stream, true);
		errno = ENOMEM;
		return NULL;
	}
	mpa->startup = &startup->common;
	link_use_notes(&mpa->link, &mpa->notes);
	startup_init(mpa->startup, &ops, &mpa->link, plain_ddp);
	mpa->link.ops = &mpa_ops;
	mpa->link.local = stream->local;
	mpa->link.peer = stream->peer;
	mpa_set_stream(mpa, stream);
	return mpa;
}

struct link *mpa_initiate(struct stream *stream, const struct stream_route *route, bool plain_ddp,
			  const struct link_offer *offer, uint64_t patience_ns)
{
	struct mpa_link *mpa = create(stream, plain_ddp);

	if (!mpa)
		return NULL;

	struct mpa_startup *own = mpa_startup_of(mpa);
	bool fits_enhanced = offer->private_length <= MPA_MAX_PRIVATE_DATA - MPA_ENHANCED_SIZE;

	startup_initiate(mpa->startup, offer, patience_ns);
	own->revision = fits_enhanced ? (uint8_t)settings()->mpa_revision : 1;
	own->route = *route;
	mpa->link.peer = route->peer;
	return &mpa->link;
}

struct link *mpa_respond(struct stream *stream, roi_zone zone, bool plain_ddp)
{
	struct mpa_link *mpa = create(stream, plain_ddp);

	if (!mpa)
		return NULL;
	mpa_startup_of(mpa)->route.zone = zone;
	return &mpa->link;
}

static roi_status fail_for_memory(void)
{
	return fail(ROI_NO_RESOURCES, "out of memory for a connection");
}

roi_status mpa_open_loop(struct link **link)
{
	struct stream *stream;
	roi_status status = tcp_dial_self(&stream);

	if (status)
		return status;

	struct mpa_link *mpa = create(stream, false);

	if (!mpa)
		return fail_for_memory();
	mpa_startup_of(mpa)->loop = true;
	*link = &mpa->link;
	return ROI_OK;
}

static roi_status open_port(struct link_port *port)
{
	struct link_place *place = &port->place;
	unsigned flags = (place->v6_only ? TCP_BIND_V6_ONLY : 0) |
			 (place->share_port ? TCP_BIND_SHARED : 0) |
			 (place->is_probe ? TCP_BIND_STRICT : 0);

	return tcp_bind(place->zone, &place->local, flags, &port->fd);
}

static roi_status listen_on_port(struct link_port *port)
{
	netns_keep_to_host(port->place.zone, port->fd);
	return tcp_listen(port->fd, &port->place.local, port->place.traffic_class);
}

static struct link *accept_from_port(struct link_port *port)
{
	struct stream *stream = stream_accept(port->fd);

	return stream ? mpa_respond(stream, port->place.zone, port->place.plain_ddp) : NULL;
}

static roi_status dial(const struct link_place *place, struct link_port *port,
		       const union address *peer, const struct link_offer *offer, uint64_t patience_ns,
		       struct link **link)
{
	struct stream_route route = {place->zone,
				     place->local,
				     *peer,
				     place->traffic_class,
				     place->any_port_will_do,
				     place->interface_index};
	struct stream *stream;

	if (port) {
		route.local = port->place.local;
		tcp_lend_port(port->fd);
	}

	roi_status status = stream_dial(&route, &stream);

	if (status)
		return status;
	*link = mpa_initiate(stream, &route, place->plain_ddp, offer, patience_ns);
	return *link ? ROI_OK : fail_for_memory();
}

const struct link_transport mpa_transport = {
	.open = open_port,
	.listen = listen_on_port,
	.accept = accept_from_port,
	.dial = dial,
};
