#include "drivers/soft/transport/segmenter.h"

#include "base/buffer.h"
#include "drivers/soft/transport/ack.h"

static inline bool give(struct qp *qp, struct segment *header, const struct iovec *iov, int count,
			unsigned flags)
{
	struct link *link = qp->progress.link;

	assert(progress_is_mine(&qp->progress));
	header->ack = qp->in.executed;

	enum link_result result = link->ops->send(link, header, iov, count, flags);

	if (LIKELY(result == LINK_DONE)) {
		ack_note_sent(qp);
		qp->out.given += header->length;
	} else if (result == LINK_BROKEN) {
		progress_set_output(&qp->progress, OUTPUT_BROKEN);
	}
	qp->out.unflushed = true;
	return result == LINK_DONE;
}

bool segmenter_send_whole(struct qp *qp, struct segment *header, const void *bytes, uint32_t length,
			  unsigned flags)
{
	header->flags |= SEGMENT_LAST;
	header->length = header->message_length = length;
	return give(qp, header, &(struct iovec){(void *)bytes, length}, length != 0, flags);
}

bool segmenter_send_short(struct qp *qp, struct segment *header, const void *bytes, uint32_t length)
{
	header->flags |= SEGMENT_LAST;
	header->length = length;
	return give(qp, header, &(struct iovec){(void *)bytes, length}, 1, 0);
}

static inline enum step send_piece(struct qp *qp, struct message *message, uint32_t *offset,
				   uint32_t length, const struct iovec *iov, int count, unsigned flags)
{
	struct segment *header = &message->header;

	header->length = length;
	if (*offset + length == header->message_length)
		header->flags |= SEGMENT_LAST;
	if (header->flags & SEGMENT_TAGGED)
		header->tagged_offset += *offset;
	else
		header->message_offset = *offset;
	if (!give(qp, header, iov, count, flags))
		return STEP_BLOCKED;
	*offset += length;
	return header->flags & SEGMENT_LAST ? STEP_FINISHED : STEP_MORE;
}

/* Memory that may fault, or lies in pieces, never reaches the link: it goes through a buffer. */
COLD static enum step send_bounced(struct qp *qp, struct message *message, uint32_t *offset,
				   uint32_t length)
{
	uint8_t *buffer = buffer_borrow();
	enum step step = STEP_REFUSED;

	length = MIN(length, MIN(qp->progress.link->max_copied, (uint32_t)BUFFER_SIZE));
	if (buffer && buffer_list_read(&message->list, *offset, buffer, length))
		step = send_piece(qp, message, offset, length, &(struct iovec){buffer, length}, 1,
				  LINK_SEND_COPY);
	buffer_return(buffer);
	return step;
}

enum step segmenter_send(struct qp *qp, struct message *message, uint32_t *offset)
{
	uint32_t length = MIN(message->header.message_length - *offset, segmenter_limit(qp));
	struct spans spans;

	if (message->bytes)
		return send_piece(qp, message, offset, length,
				  &(struct iovec){(void *)(message->bytes + *offset), length},
				  length != 0, 0);

	const struct buffer_list *list = &message->list;
	uint8_t *memory =
		list->count == 1 && length
			? region_cache_memory(&qp->regions, list->scope->pd, list->right, list->sge)
			: NULL;

	if (memory) {
		enum step step = send_piece(qp, message, offset, length,
					    &(struct iovec){memory + *offset, length}, 1, 0);

		region_cache_finish(&qp->regions);
		return step;
	}
	if (UNLIKELY(spans_pin(&spans, list, *offset, length)))
		return STEP_REFUSED;
	if (UNLIKELY(spans.indirect)) {
		spans_unpin(&spans);
		return send_bounced(qp, message, offset, length);
	}

	enum step step = send_piece(qp, message, offset, length, spans.iov, spans.count, 0);

	spans_unpin(&spans);
	return step;
}
