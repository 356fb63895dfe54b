#include "drivers/soft/trunk/outbox.h"

#include "drivers/soft/trunk/lane.h"
#include "stream/cursor.h"

#include <stdlib.h>

/* The count goes back after this much, and otherwise at the lane's next review. */
enum { TELL_AFTER = OUTBOX_WINDOW / 16 };

struct notice {
	struct notice *next;
	struct segment segment;
	uint8_t payload[];
};

static size_t size_of(uint32_t length)
{
	return sizeof(struct notice) + length;
}

void outbox_add(struct lane *lane, const struct segment *segment, const struct iovec *iov)
{
	struct outbox *outbox = &lane->outbox;
	struct notice *notice = malloc(size_of(segment->length));

	if (!notice) {
		lane_condemn(lane, ROI_NO_RESOURCES, "there is no memory for what it must send");
		return;
	}
	notice->next = NULL;
	notice->segment = *segment;
	notice->segment.flags |= SEGMENT_NOTICE;
	cursor_gather(&(struct cursor){iov, 0}, notice->payload, segment->length);
	*(outbox->last ? &outbox->last->next : &outbox->first) = notice;
	outbox->last = notice;
	if (!outbox->unsent)
		outbox->unsent = notice;
	outbox->size += size_of(segment->length);
	lane->is_unflushed = true;
	progress_note_traffic(&lane->host.source);
}

static void drop_first(struct outbox *outbox)
{
	struct notice *first = outbox->first;

	outbox->first = first->next;
	if (!outbox->first)
		outbox->last = NULL;
	outbox->size -= size_of(first->segment.length);
	outbox->confirmed++;
	free(first);
}

static void tell_count(struct lane *lane)
{
	struct segment count = control_segment(0, CONTROL_ACK);

	count.ack = lane->outbox.received;
	if (lane->is_in_memory || lane_put(lane, &count, &(struct iovec){0}, 0, 0)) {
		lane->outbox.owes_count = false;
		lane->outbox.untold = 0;
	}
}

bool outbox_pump(struct lane *lane, unsigned flags)
{
	struct outbox *outbox = &lane->outbox;

	if (outbox->owes_count)
		tell_count(lane);
	for (struct notice *notice; (notice = outbox->unsent);) {
		struct iovec payload = {notice->payload, notice->segment.length};

		if (!lane_put(lane, &notice->segment, &payload, 1, flags))
			return false;
		outbox->unsent = notice->next;
		outbox->sent++;
		/* A ring loses nothing. */
		if (lane->is_in_memory)
			drop_first(outbox);
	}
	return true;
}

void outbox_note_received(struct outbox *outbox, uint32_t length)
{
	outbox->received++;
	outbox->untold += size_of(length);
	outbox->owes_count |= outbox->untold >= TELL_AFTER;
}

bool outbox_confirm(struct outbox *outbox, uint32_t count)
{
	if (count - outbox->confirmed > outbox->sent - outbox->confirmed)
		return false;
	while (outbox->confirmed != count)
		drop_first(outbox);
	return true;
}

void outbox_rewind(struct outbox *outbox)
{
	outbox->unsent = outbox->first;
	outbox->sent = outbox->confirmed;
	outbox->owes_count = false;
	outbox->untold = 0;
}

void outbox_clear(struct outbox *outbox)
{
	while (outbox->first)
		drop_first(outbox);
	outbox_rewind(outbox);
}
