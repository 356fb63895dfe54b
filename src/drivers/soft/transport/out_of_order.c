#include "drivers/soft/transport/out_of_order.h"

#include "drivers/soft/transport/requester.h"

static bool write_if_relaxed(const struct buffer_list *list, uint32_t offset,
			     const struct arrival *arrival)
{
	struct spans spans;
	bool relaxed = true;

	if (spans_pin(&spans, list, offset, arrival->segment.length))
		return false;
	for (int i = 0; i < spans.count; i++)
		relaxed &= spans.keys[i]->relaxed;

	bool written = relaxed && spans_write(&spans, arrival->payload, false);

	spans_unpin(&spans);
	return written;
}

static bool lies_within(uint64_t offset, uint32_t length, uint32_t start, uint32_t end)
{
	return offset >= start && offset <= end && length <= end - offset;
}

static bool place_write(struct qp *qp, const struct arrival *arrival)
{
	const struct segment *segment = &arrival->segment;
	roi_sge sge = {segment->tagged_offset, segment->length, segment->stag};
	struct buffer_list list = {&sge, 1, ROI_ACCESS_REMOTE_WRITE, &qp->scope};

	return qp->in.write_length && segment->flags & SEGMENT_TAGGED &&
	       write_if_relaxed(&list, 0, arrival);
}

static bool place_send(struct qp *qp, const struct arrival *arrival)
{
	const struct inbound *in = &qp->in;
	const struct segment *segment = &arrival->segment;

	if (!in->has_receive || !in->send_length || segment->flags & SEGMENT_TAGGED ||
	    !lies_within(segment->message_offset, segment->length, in->send_length, qp->receive.length))
		return false;

	struct key_scope scope;
	struct buffer_list list = receive_buffers(qp, &scope);

	return write_if_relaxed(&list, segment->message_offset, arrival);
}

static bool place_read_response(struct qp *qp, const struct arrival *arrival)
{
	const struct segment *segment = &arrival->segment;

	if (!qp->in.response_length || !(segment->flags & SEGMENT_TAGGED) ||
	    !lies_within(segment->tagged_offset, segment->length, qp->in.response_length,
			 requester_read_length(qp)))
		return false;

	struct buffer_list list = requester_read_sink(qp);

	return write_if_relaxed(&list, (uint32_t)segment->tagged_offset, arrival);
}

/* The link offers only the rest of a message that has started. If its start was placed, it was checked
 * whole and has its receive, and every request before it has been carried out: so it cannot be refused
 * or replayed any more. Its last segment waits, to be the last in memory too. RFC 5041, 5.3. */
static bool place_one(void *context, const struct arrival *arrival)
{
	struct qp *qp = context;
	bool placed = false;

	if (qp->in.state != RESPONDER_READY || !arrival->segment.length ||
	    arrival->segment.flags & SEGMENT_LAST)
		return false;
	switch (arrival->segment.ulp & RDMAP_OPCODE_MASK) {
	case RDMAP_WRITE:
		placed = place_write(qp, arrival);
		break;
	case RDMAP_READ_RESPONSE:
		placed = place_read_response(qp, arrival);
		break;
	case RDMAP_SEND:
	case RDMAP_SEND_SOLICITED:
		placed = place_send(qp, arrival);
		break;
	default: /* a Send with Invalidate is refused at its end if the key is bad */
		break;
	}
	qp->counters.placed_early += placed;
	return placed;
}

void place_out_of_order(struct qp *qp)
{
	qp->progress.link->ops->offer_early(qp->progress.link, place_one, qp);
}
