/* Moving an arriving payload into registered memory. With the queue pair's lock held. */
#pragma once

#include "drivers/soft/queues/qp.h"

enum link_result place_payload_slowly(struct qp *qp, const struct buffer_list *list, uint32_t offset,
				      enum refusal *refusal);

/* Places what has come of the present arrival at `offset` in `list`, or drops it if `list` is NULL. A
 * message's last bytes are written last, once the payload is proven (RFC 5041, 5.4). LINK_DONE once all
 * has been taken, even if `*refusal` says that it could not be placed. */
static inline enum link_result place_payload(struct qp *qp, const struct buffer_list *list,
					     uint32_t offset, enum refusal *refusal)
{
	const struct arrival *arrival = &qp->in.arrival;
	uint32_t length = arrival->segment.length;
	bool is_plain = list && length && arrival->payload && (arrival->segment.flags & SEGMENT_LAST) &&
			(uint64_t)offset + length <= list->sge->length;
	uint8_t *memory =
		is_plain ? region_cache_memory(&qp->regions, list->scope->pd, list->right, list->sge)
			 : NULL;

	*refusal = REFUSAL_NONE;
	if (!memory)
		return length ? place_payload_slowly(qp, list, offset, refusal) : LINK_DONE;
	words_copy_with_ending(memory + offset, arrival->payload, length);
	region_cache_finish(&qp->regions);
	return LINK_DONE;
}
