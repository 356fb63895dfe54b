#include "drivers/soft/transport/segmenter.h"

#include "base/buffer.h"
#include "drivers/soft/transport/ack.h"

#include <stdlib.h>

static inline enum link_result give(struct qp *qp, struct segment *header, const struct iovec *iov,
				    int count, unsigned flags, size_t *taken)
{
	struct link *link = qp->progress.link;
	bool continues = link->mid_segment;

	assert(lock_is_mine(&qp->progress.lock));
	header->ack = qp->in.executed;

	enum link_result result = link->ops->send(link, header, iov, count, flags, taken);

	if (!continues && (result == LINK_DONE || link->mid_segment))
		ack_note_sent(qp);
	qp->out.unflushed = true;
	if (UNLIKELY(result == LINK_BROKEN))
		progress_set_output(&qp->progress, OUTPUT_BROKEN);
	return result;
}

bool segmenter_send_whole(struct qp *qp, struct segment header, const void *bytes, uint32_t length,
			  unsigned flags)
{
	struct iovec iov = {(void *)bytes, length};
	size_t taken = 0;

	header.flags |= SEGMENT_LAST;
	header.length = header.message_length = length;
	return give(qp, &header, &iov, length != 0, flags, &taken) == LINK_DONE;
}

bool segmenter_send_short(struct qp *qp, struct segment *header, const void *bytes, uint32_t length)
{
	size_t taken = 0;

	header->flags |= SEGMENT_LAST;
	header->length = length;
	return give(qp, header, &(struct iovec){(void *)bytes, length}, 1, 0, &taken) == LINK_DONE;
}

static inline enum step send_piece(struct qp *qp, struct message *message, uint32_t *offset,
				   uint32_t length, const struct iovec *iov, int count, unsigned flags)
{
	struct segment *header = &message->header;
	size_t taken = 0;

	header->length = length;
	if (*offset + length == header->message_length)
		header->flags |= SEGMENT_LAST;
	if (header->flags & SEGMENT_TAGGED)
		header->tagged_offset += *offset;
	else
		header->message_offset = *offset;

	enum link_result result = give(qp, header, iov, count, flags, &taken);

	*offset += (uint32_t)taken;
	qp->out.segment_left = length - (uint32_t)taken;
	if (result != LINK_DONE)
		return STEP_BLOCKED;
	return header->flags & SEGMENT_LAST ? STEP_FINISHED : STEP_MORE;
}

/* Memory that may fault, or lies in pieces, never reaches the link: it goes through a buffer. If its
 * key became guarded in the middle of a segment, the link is made to keep the rest. */
COLD static enum step send_bounced(struct qp *qp, struct message *message, uint32_t *offset,
				   uint32_t length, unsigned flags)
{
	bool continues = qp->progress.link->mid_segment;
	uint8_t *buffer = continues ? malloc(length) : buffer_borrow();
	enum step step = STEP_REFUSED;

	length = continues ? length
			   : MIN(length, MIN(qp->progress.link->max_copied, (uint32_t)BUFFER_SIZE));
	if (buffer && buffer_list_read(&message->list, *offset, buffer, length))
		step = send_piece(qp, message, offset, length, &(struct iovec){buffer, length}, 1,
				  flags | (continues ? LINK_SEND_FORCE : LINK_SEND_COPY));
	if (continues)
		free(buffer);
	else
		buffer_return(buffer);
	return step;
}

static inline enum step send_list(struct qp *qp, struct message *message, uint32_t *offset,
				  uint32_t length, unsigned flags)
{
	struct spans spans;

	if (UNLIKELY(spans_pin(&spans, &message->list, *offset, length)))
		return STEP_REFUSED;
	if (UNLIKELY(spans.indirect)) {
		spans_unpin(&spans);
		return send_bounced(qp, message, offset, length, flags);
	}

	enum step step = send_piece(qp, message, offset, length, spans.iov, spans.count, flags);

	spans_unpin(&spans);
	return step;
}

enum step segmenter_send(struct qp *qp, struct message *message, uint32_t *offset, unsigned flags)
{
	const struct link *link = qp->progress.link;
	uint32_t length = UNLIKELY(link->mid_segment)
				  ? qp->out.segment_left
				  : MIN(message->header.message_length - *offset, link->max_payload);

	if (message->bytes)
		return send_piece(qp, message, offset, length,
				  &(struct iovec){(void *)(message->bytes + *offset), length},
				  length != 0, flags);

	enum step step = send_list(qp, message, offset, length, flags);

	if (UNLIKELY(step == STEP_REFUSED))
		qp->out.abandoned = link->mid_segment;
	return step;
}
