#include "link/capture/tap.h"

#include "base/buffer.h"
#include "base/lock.h"
#include "base/log.h"
#include "link/capture/pcap.h"
#include "stream/cursor.h"
#include "wire/bundle.h"
#include "wire/bytes.h"
#include "wire/ddp.h"
#include "wire/fpdu.h"
#include "wire/mpa.h"

#include <stdlib.h>

enum { PIECE = 32 * 1024 };

/* Above the ports that Linux picks. */
enum { FIRST_SPARE_PORT = 61000, SPARE_PORTS = 65536 - FIRST_SPARE_PORT };

/* The segment that is crossing, in one direction. */
struct crossing {
	struct segment segment;
	uint32_t done;
	uint32_t send_msn;
};

struct tap {
	struct link_ops ops;
	const struct link_ops *real;
	struct list node;
	struct conversation conversation;
	uint16_t dialling_port, lane; /* the link's; the conversation may show another port */
	unsigned own;		      /* which end this is */
	bool is_loop;
	struct crossing crossings[2];
};

static struct {
	struct lock lock;
	struct list all;
	unsigned spares_used;
} taps;

void taps_start(void)
{
	taps.lock = (struct lock){0};
	list_init(&taps.all);
}

static struct tap *tap_of(const struct link *link)
{
	return CONTAINER_OF(link->ops, struct tap, ops);
}

static void write_frame(struct tap *tap, unsigned from, const struct segment *segment,
			struct cursor *payload)
{
	uint8_t *frame = buffer_borrow();

	if (!frame)
		return;

	size_t header = ddp_encode(frame + FPDU_ULPDU_AT, segment);

	cursor_gather(payload, frame + FPDU_ULPDU_AT + header, segment->length);
	pcap_send(&tap->conversation, from, frame,
		  fpdu_seal(&(struct fpdu_flow){0}, frame, header + segment->length));
	buffer_return(frame);
}

/* Between roi ends an immediate rides in the header. It is shown as RFC 7306's message of its own. */
static void write_immediate(struct tap *tap, unsigned from)
{
	struct crossing *crossing = &tap->crossings[from];
	uint8_t body[RDMAP_IMMEDIATE_SIZE];
	struct segment segment = {
		.ulp = RDMAP_VERSION_1 | RDMAP_IMMEDIATE,
		.flags = SEGMENT_LAST,
		.length = sizeof body,
		.msn = ++crossing->send_msn,
	};

	put_be64(body, crossing->segment.immediate);
	write_frame(tap, from, &segment, &(struct cursor){&(struct iovec){body, sizeof body}, 0});
}

/* False for roi's own control messages, which have no standard form. */
static bool make_standard(const struct link *link, struct crossing *crossing, struct segment *segment)
{
	if (!link->extended || (segment->flags & SEGMENT_TAGGED))
		return true;
	if (segment->queue == QUEUE_CONTROL && segment->control == CONTROL_DATAGRAM)
		*segment = (struct segment){.ulp = RDMAP_VERSION_1 | RDMAP_SEND,
					    .flags = segment->flags,
					    .length = segment->length};
	if (segment->queue == QUEUE_SEND)
		segment->msn = crossing->send_msn + 1;
	return segment->queue != QUEUE_CONTROL;
}

/* Writes the next `length` bytes of the segment that is crossing. */
static void write_part(const struct link *link, unsigned from, const struct iovec *iov, size_t length)
{
	struct tap *tap = tap_of(link);
	struct crossing *crossing = &tap->crossings[from];
	struct cursor payload = {iov, 0};
	struct segment whole = crossing->segment, piece;

	if ((!length && whole.length) || !make_standard(link, crossing, &whole))
		return;
	do {
		piece = whole;
		piece.length = (uint32_t)MIN(length, (size_t)PIECE);
		if (piece.flags & SEGMENT_TAGGED)
			piece.tagged_offset += crossing->done;
		else
			piece.message_offset += crossing->done;
		crossing->done += piece.length;
		if (crossing->done != whole.length)
			piece.flags &= (uint8_t)~SEGMENT_LAST;
		write_frame(tap, from, &piece, &payload);
		length -= piece.length;
	} while (length);
	if (!(piece.flags & SEGMENT_LAST))
		return;
	crossing->send_msn += !(piece.flags & SEGMENT_TAGGED) && piece.queue == QUEUE_SEND;
	if (piece.flags & SEGMENT_IMMEDIATE)
		write_immediate(tap, from);
}

static void begin(struct crossing *crossing, const struct segment *segment)
{
	crossing->segment = *segment;
	crossing->done = 0;
}

/* A bundle is shown as the requests in it. False for any other segment. */
static bool write_bundle(const struct link *link, unsigned from, const struct segment *segment,
			 const uint8_t *at)
{
	if (!link->in_memory || !is_bundle(segment))
		return false;

	const uint8_t *end = at + segment->length, *payload;
	struct segment request;

	while ((payload = bundle_take(&at, end, &request))) {
		begin(&tap_of(link)->crossings[from], &request);
		write_part(link, from, &(struct iovec){(void *)payload, request.length},
			   request.length);
	}
	return true;
}

static enum link_result tap_send(struct link *link, struct segment *segment, const struct iovec *iov,
				 int count, unsigned flags)
{
	struct tap *tap = tap_of(link);
	enum link_result result = tap->real->send(link, segment, iov, count, flags);

	if (result != LINK_DONE || (count && write_bundle(link, tap->own, segment, iov->iov_base)))
		return result;
	begin(&tap->crossings[tap->own], segment);
	write_part(link, tap->own, iov, segment->length);
	return result;
}

static enum link_result tap_receive(struct link *link, struct arrival *arrival)
{
	struct tap *tap = tap_of(link);
	enum link_result result = tap->real->receive(link, arrival);
	struct iovec payload = {(void *)arrival->payload, arrival->segment.length};

	if (result != LINK_DONE || tap->is_loop ||
	    write_bundle(link, !tap->own, &arrival->segment, arrival->payload))
		return result;
	begin(&tap->crossings[!tap->own], &arrival->segment);
	if (payload.iov_base || !payload.iov_len)
		write_part(link, !tap->own, &payload, payload.iov_len);
	return result;
}

static enum link_result tap_place(struct link *link, const struct iovec *iov, int count, size_t *placed)
{
	struct tap *tap = tap_of(link);
	enum link_result result = tap->real->place(link, iov, count, placed);

	if (*placed && !tap->is_loop)
		write_part(link, !tap->own, iov, *placed);
	return result;
}

static void tap_destroy(struct link *link)
{
	struct tap *tap = tap_of(link);

	pcap_close(&tap->conversation, tap->own);
	lock_take(&taps.lock);
	list_remove(&tap->node);
	lock_release(&taps.lock);
	link->ops = tap->real;
	free(tap);
	link->ops->destroy(link);
}

static bool is_other_end(const struct tap *tap, const struct tap *other)
{
	const union address *ends = tap->conversation.ends, *others = other->conversation.ends;

	return other->own != tap->own && other->lane == tap->lane &&
	       other->dialling_port == tap->dialling_port && address_same_host(&others[0], &ends[0]) &&
	       address_equal(&others[1], &ends[1]);
}

static bool looks_alike(const struct tap *tap, const struct tap *other)
{
	const union address *ends = tap->conversation.ends, *others = other->conversation.ends;

	return address_equal(&others[0], &ends[0]) && address_equal(&others[1], &ends[1]);
}

static bool any_tap(bool (*matches)(const struct tap *, const struct tap *), const struct tap *tap)
{
	LIST_EACH(node, &taps.all)
		if (matches(tap, CONTAINER_OF(node, struct tap, node)))
			return true;
	return false;
}

/* False if this process holds the other end too, which records both directions already. Links that
 * share their addresses are shown with different ports. */
static bool enrol(struct tap *tap)
{
	lock_take(&taps.lock);

	bool is_new = !any_tap(is_other_end, tap);

	for (int tries = 0; is_new && tries < SPARE_PORTS && any_tap(looks_alike, tap); tries++)
		address_set_port(&tap->conversation.ends[0],
				 (uint16_t)(FIRST_SPARE_PORT + taps.spares_used++ % SPARE_PORTS));
	if (is_new)
		list_append(&taps.all, &tap->node);
	lock_release(&taps.lock);
	return is_new;
}

static void write_startup(struct tap *tap, unsigned from, const struct link_offer *offer)
{
	uint8_t bytes[MPA_MAX_FRAME];
	struct mpa_frame frame = {.revision = 1,
				  .private_length = offer->private_length,
				  .private_data = offer->private_data};

	pcap_send(&tap->conversation, from, bytes,
		  mpa_encode(bytes, from ? MPA_REPLY : MPA_REQUEST, &frame));
}

void tap_link(struct link *link, const struct link_offer *own, bool dialled)
{
	struct tap *tap = calloc(1, sizeof *tap);
	struct link_ops ops = *link->ops;

	if (!tap) {
		log_error("no memory to capture the connection with %s",
			  address_text(&link->peer).text);
		return;
	}
	ops.send = tap_send;
	ops.receive = tap_receive;
	ops.place = tap_place;
	ops.destroy = tap_destroy;
	/* A direct copy would pass both ends' taps by. */
	ops.grant = NULL;
	ops.revoke = NULL;
	ops.copy_direct = NULL;
	*tap = (struct tap){.ops = ops,
			    .real = link->ops,
			    .dialling_port = address_port(dialled ? &link->local : &link->peer),
			    .lane = link->lane,
			    .own = !dialled,
			    .is_loop = address_equal(&link->local, &link->peer)};
	tap->conversation.ends[tap->own] = link->local;
	tap->conversation.ends[!tap->own] = link->peer;
	if (tap->is_loop)
		address_set_port(&tap->conversation.ends[1], address_port(&link->peer) ^ 1);
	if (!enrol(tap)) {
		free(tap);
		return;
	}
	pcap_connect(&tap->conversation);
	write_startup(tap, 0, dialled ? own : link->peer_offer);
	write_startup(tap, 1, dialled ? link->peer_offer : own);
	link->ops = &tap->ops;
}
