#include "drivers/soft/transport/placement.h"

#include "base/buffer.h"

/* Takes payload from the link into `iov` and then, if `iov` reaches `body`, into `in->ending`. */
static enum link_result take(struct qp *qp, struct iovec *iov, int count, uint32_t end, uint32_t body)
{
	struct inbound *in = &qp->in;
	uint32_t length = in->arrival.segment.length, from = MAX(in->placed, body);
	size_t placed = 0;

	if (end >= body && from < length)
		iov[count++] = (struct iovec){in->ending + (from - body), length - from};

	enum link_result result = qp->progress.link->ops->place(qp->progress.link, iov, count, &placed);

	in->placed += (uint32_t)placed;
	return result;
}

/* For payload that is dropped, or whose memory the link must not touch. */
COLD static enum link_result take_through_buffer(struct qp *qp, const struct buffer_list *list,
						 uint32_t offset, uint32_t body, enum refusal *refusal)
{
	struct inbound *in = &qp->in;
	uint8_t spare[1024], *borrowed = buffer_borrow(), *buffer = borrowed ? borrowed : spare;
	uint32_t room = borrowed ? BUFFER_SIZE : sizeof spare;
	enum link_result result;

	do {
		uint32_t from = MIN(in->placed, body), end = from + MIN(body - from, room);
		struct iovec iov[2] = {{buffer, end - from}};

		result = take(qp, iov, end > from, end, body);
		if (list)
			*refusal = buffer_list_write(list, offset + from, buffer,
						     MIN(in->placed, body) - from, false);
	} while (result == LINK_DONE && in->placed < in->arrival.segment.length && !*refusal);
	buffer_return(borrowed);
	return result;
}

static enum link_result take_in_pieces(struct qp *qp, const struct buffer_list *list, uint32_t offset,
				       enum refusal *refusal)
{
	struct inbound *in = &qp->in;
	const struct segment *segment = &in->arrival.segment;
	uint32_t kept =
		segment->flags & SEGMENT_LAST ? MIN(segment->length, (uint32_t)sizeof in->ending) : 0;
	uint32_t body = segment->length - kept, from = MIN(in->placed, body);
	enum link_result result;
	struct spans spans;

	if (!list)
		return take_through_buffer(qp, NULL, 0, body, refusal);
	*refusal = spans_pin(&spans, list, offset + from, body - from);
	if (*refusal)
		return LINK_AGAIN;
	if (LIKELY(!spans.indirect)) {
		result = take(qp, spans.iov, spans.count, body, body);
		spans_unpin(&spans);
	} else {
		spans_unpin(&spans);
		result = take_through_buffer(qp, list, offset, body, refusal);
	}
	if (result == LINK_DONE && !*refusal)
		*refusal = buffer_list_write(list, offset + body, in->ending, kept, true);
	return result == LINK_DONE && in->placed < segment->length ? LINK_AGAIN : result;
}

enum link_result place_payload_slowly(struct qp *qp, const struct buffer_list *list, uint32_t offset,
				      enum refusal *refusal)
{
	const struct arrival *arrival = &qp->in.arrival;

	if (!arrival->payload)
		return take_in_pieces(qp, list, offset, refusal);
	if (list && LIKELY(!arrival->placed))
		*refusal = buffer_list_write(list, offset, arrival->payload, arrival->segment.length,
					     arrival->segment.flags & SEGMENT_LAST);
	return LINK_DONE;
}
