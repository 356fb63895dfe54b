#include "link/stripe.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/settings.h"
#include "wire/rdmap.h"

#include <stdlib.h>

/* A shorter one is not worth its mark. */
enum { STRIPED_PAYLOAD = 16 * 1024 };

/* Marks go even if there is no room, so a peer that leaves them unread must not earn more. */
enum { MOST_WAITING_MARKS = 1024 };

struct stripe {
	struct link link; /* its descriptor is an epoll set of the strands' */
	uint64_t present, used, unflushed;
	unsigned next;	  /* to be offered a segment */
	unsigned reading; /* it has been marked, or is 0 */
	unsigned waiting_marks;
	uint32_t payload_left; /* of a segment that is being placed */
	struct link *strands[MAX_STRANDS];
	uint32_t watched[MAX_STRANDS];
	struct link_failure failure;
};

#define BIT(number) (UINT64_C(1) << (number))
#define EACH_STRAND(number, set)              \
	for (uint64_t left = (set), (number); \
	     left && ((number) = (uint64_t)__builtin_ctzll(left), true); left &= left - 1)

static struct stripe *stripe_of(const struct link *link)
{
	return CONTAINER_OF(link, struct stripe, link);
}

static void watch(struct stripe *stripe, uint64_t number, uint32_t events)
{
	uint32_t *watched = &stripe->watched[number];

	if (events != *watched)
		epoll_ctl(stripe->link.fd,
			  !events    ? EPOLL_CTL_DEL
			  : *watched ? EPOLL_CTL_MOD
				     : EPOLL_CTL_ADD,
			  stripe->strands[number]->fd, &(struct epoll_event){.events = events});
	*watched = events;
}

/* Only input on the strand that is being read is of any use. */
static void publish(struct stripe *stripe)
{
	stripe->link.deadline = 0;
	EACH_STRAND(number, stripe->present) {
		const struct link *strand = stripe->strands[number];

		watch(stripe, number, strand->events & (number == stripe->reading ? ~0U : EPOLLOUT));
		stripe->link.deadline = earlier_deadline(stripe->link.deadline, strand->deadline);
	}
	stripe->link.has_input = stripe->strands[stripe->reading]->has_input;
}

static enum link_result pass_on(struct stripe *stripe, const struct link *strand,
				enum link_result result)
{
	if (result == LINK_BROKEN) {
		*stripe->link.failure = *strand->failure;
		stripe->link.was_closed = strand->was_closed;
		stripe->link.outwaited = strand->outwaited;
	}
	if (result != LINK_AGAIN)
		return result;
	/* A failure elsewhere is reported once all that had arrived has been taken. */
	if (stripe->link.failure->status)
		return LINK_BROKEN;
	publish(stripe);
	return LINK_AGAIN;
}

static bool is_mark(const struct segment *segment)
{
	return !segment->channel && segment->control == CONTROL_MARK && !segment->length;
}

/* After a failure LINK_AGAIN is final, so it must come from the kernel. */
static struct link *strand_to_read(struct stripe *stripe)
{
	struct link *strand = stripe->strands[stripe->reading];

	if (UNLIKELY(stripe->link.failure->status))
		strand->ops->on_event(strand, EPOLLIN, 0);
	return strand;
}

static enum link_result stripe_receive(struct link *link, struct arrival *arrival)
{
	struct stripe *stripe = stripe_of(link);

	if (UNLIKELY(link->failure->status == ROI_PROTOCOL_ERROR))
		return LINK_BROKEN;
	for (;;) {
		struct link *strand = strand_to_read(stripe);
		enum link_result result = strand->ops->receive(strand, arrival);

		if (result != LINK_DONE || stripe->reading || !is_mark(&arrival->segment)) {
			stripe->payload_left =
				result == LINK_DONE && !arrival->payload ? arrival->segment.length : 0;
			if (!stripe->payload_left && (result == LINK_DONE || result == LINK_CORRUPT))
				stripe->reading = 0;
			return pass_on(stripe, strand, result);
		}
		if (arrival->segment.immediate - 1 >= MAX_STRANDS - 1 ||
		    !stripe->strands[arrival->segment.immediate]) {
			*link->failure =
				(struct link_failure){ROI_PROTOCOL_ERROR, TERM_DDP_LOCAL, false,
						      "the peer marked a strand that does not exist"};
			return LINK_BROKEN;
		}
		stripe->reading = (unsigned)arrival->segment.immediate;
		/* Its last read may have fallen short, long ago. */
		strand = stripe->strands[stripe->reading];
		strand->ops->on_event(strand, EPOLLIN, 0);
	}
}

static enum link_result stripe_place(struct link *link, const struct iovec *iov, int count,
				     size_t *placed)
{
	struct stripe *stripe = stripe_of(link);
	struct link *strand = strand_to_read(stripe);
	enum link_result result = strand->ops->place(strand, iov, count, placed);

	stripe->payload_left -= MIN((uint32_t)*placed, stripe->payload_left);
	if (!stripe->payload_left && (result == LINK_DONE || result == LINK_CORRUPT))
		stripe->reading = 0;
	return pass_on(stripe, strand, result);
}

static enum link_result send_on(struct stripe *stripe, unsigned number, struct segment *segment,
				const struct iovec *iov, int count, unsigned flags)
{
	struct link *strand = stripe->strands[number];
	enum link_result result = strand->ops->send(strand, segment, iov, count, flags);

	stripe->unflushed |= BIT(number);
	return result == LINK_BROKEN ? pass_on(stripe, strand, result) : result;
}

static enum link_result stripe_send(struct link *link, struct segment *segment, const struct iovec *iov,
				    int count, unsigned flags)
{
	struct stripe *stripe = stripe_of(link);
	struct segment mark = {.ulp = RDMAP_VERSION_1 | RDMAP_EXTENSION,
			       .flags = SEGMENT_LAST,
			       .queue = QUEUE_CONTROL,
			       .control = CONTROL_MARK};
	bool stripes = segment->length >= STRIPED_PAYLOAD && !(flags & LINK_SEND_FORCE) &&
		       stripe->waiting_marks < MOST_WAITING_MARKS;
	uint64_t offered = stripes ? stripe->used : 1;

	while (offered) {
		uint64_t later = offered & ~(BIT(stripe->next) - 1);
		unsigned number = (unsigned)__builtin_ctzll(later ? later : offered);
		enum link_result result = send_on(stripe, number, segment, iov, count, flags);

		offered &= ~BIT(number);
		if (result == LINK_AGAIN)
			continue;
		if (segment->length >= STRIPED_PAYLOAD)
			stripe->next = (number + 1) % MAX_STRANDS;
		mark.immediate = number;
		stripe->waiting_marks += number != 0;
		return result == LINK_DONE && number
			       ? send_on(stripe, 0, &mark, iov, 0, LINK_SEND_FORCE)
			       : result;
	}
	publish(stripe);
	return LINK_AGAIN;
}

static enum link_result stripe_flush(struct link *link)
{
	struct stripe *stripe = stripe_of(link);

	EACH_STRAND(number, stripe->unflushed) {
		struct link *strand = stripe->strands[number];
		enum link_result result = strand->ops->flush(strand);

		if (result == LINK_BROKEN)
			return pass_on(stripe, strand, result);
		if (result == LINK_DONE)
			stripe->unflushed &= ~BIT(number);
	}
	if (!(stripe->unflushed & 1))
		stripe->waiting_marks = 0;
	link->has_room = stripe->used & ~stripe->unflushed;
	link->was_backlogged = stripe->strands[0]->was_backlogged;
	stripe->strands[0]->was_backlogged = false;
	publish(stripe);
	return stripe->unflushed ? LINK_AGAIN : LINK_DONE;
}

static bool stripe_set_waiting(struct link *link, bool waiting)
{
	struct stripe *stripe = stripe_of(link);
	struct link *strand = stripe->strands[stripe->reading];

	publish(stripe);
	return strand->ops->set_waiting(strand, waiting);
}

static void stripe_on_event(struct link *link, uint32_t events, uint64_t now)
{
	struct stripe *stripe = stripe_of(link);

	EACH_STRAND(number, stripe->present)
		stripe->strands[number]->ops->on_event(stripe->strands[number], events, now);
}

static bool stripe_check_health(struct link *link, uint64_t now)
{
	struct stripe *stripe = stripe_of(link);
	bool again = false;

	link->silence = 0;
	EACH_STRAND(number, stripe->present) {
		struct link *strand = stripe->strands[number];

		strand->silence_limit_ms = link->silence_limit_ms;
		again |= strand->ops->check_health(strand, now);
		link->silence = MAX(link->silence, strand->silence);
	}
	/* A strand's own failure would show only when it was next used. */
	if (link->silence >= MAX(link->silence_limit_ms, settings()->peer_timeout_ms) * MILLISECOND) {
		*link->failure = (struct link_failure){ROI_CONNECTION_LOST, TERM_NONE, false,
						       "its host has stopped answering"};
		link->outwaited = true;
	}
	return again;
}

static enum link_result stripe_finish(struct link *link)
{
	struct stripe *stripe = stripe_of(link);
	enum link_result result = LINK_DONE;

	link->deadline = 0;
	link->events = EPOLLIN;
	EACH_STRAND(number, stripe->present) {
		struct link *strand = stripe->strands[number];
		bool goes_on = strand->ops->finish(strand) == LINK_AGAIN;

		watch(stripe, number, goes_on ? strand->events : 0);
		/* An epoll set is never writable, so this only tells that output is held. */
		link->events |= stripe->watched[number] & EPOLLOUT;
		link->deadline = earlier_deadline(link->deadline, goes_on ? strand->deadline : 0);
		result = goes_on ? LINK_AGAIN : result;
	}
	return result;
}

static struct link *take_out(struct stripe *stripe, uint64_t number)
{
	struct link *strand = stripe->strands[number];

	watch(stripe, number, 0);
	stripe->strands[number] = NULL;
	stripe->present &= ~BIT(number);
	stripe->used &= stripe->present;
	stripe->unflushed &= stripe->present;
	return strand;
}

static void stripe_destroy(struct link *link)
{
	struct stripe *stripe = stripe_of(link);

	if (link->owner)
		actor_watch(link->owner, -1, 0);
	EACH_STRAND(number, stripe->present) {
		struct link *strand = take_out(stripe, number);

		strand->failure->status = link->failure->status;
		strand->ops->destroy(strand);
	}
	fd_close(link->fd);
	free(stripe);
}

static const struct link_ops stripe_ops = {
	.name = "tcp",
	.receive = stripe_receive,
	.place = stripe_place,
	.send = stripe_send,
	.flush = stripe_flush,
	.set_waiting = stripe_set_waiting,
	.on_event = stripe_on_event,
	.check_health = stripe_check_health,
	.finish = stripe_finish,
	.destroy = stripe_destroy,
};

bool is_stripe(const struct link *link)
{
	return link->ops == &stripe_ops;
}

const struct link *stripe_first(const struct link *link)
{
	return is_stripe(link) ? stripe_of(link)->strands[0] : link;
}

struct link *stripe_wrap(struct link *first)
{
	struct stripe *stripe = calloc(1, sizeof *stripe);
	int fd = stripe ? FD_OWN(epoll_create1(EPOLL_CLOEXEC)) : -1;

	if (fd < 0) {
		free(stripe);
		return NULL;
	}
	if (first->owner)
		actor_watch(first->owner, -1, 0);
	stripe->link = *first;
	stripe->link.ops = &stripe_ops;
	stripe->failure = *first->failure;
	stripe->link.failure = &stripe->failure;
	stripe->link.fd = fd;
	stripe->link.events = EPOLLIN;
	stripe_add(&stripe->link, 0, first);
	stripe->used = stripe->unflushed = 1;
	return &stripe->link;
}

void stripe_add(struct link *link, unsigned number, struct link *strand)
{
	struct stripe *stripe = stripe_of(link);

	/* The peer can only be lying if that one is in use. */
	struct link *unwanted = !stripe->strands[number] ? NULL
				: number == stripe->reading || (stripe->used & BIT(number))
					? strand
					: take_out(stripe, number);

	strand->owner = NULL;
	if (unwanted != strand) {
		stripe->strands[number] = strand;
		stripe->present |= BIT(number);
		publish(stripe);
	}
	if (unwanted)
		unwanted->ops->destroy(unwanted);
}

uint64_t stripe_strands(const struct link *link)
{
	return stripe_of(link)->present;
}

void stripe_use(struct link *link, uint64_t strands)
{
	stripe_of(link)->used = (strands & stripe_of(link)->present) | 1;
}

struct link *stripe_remove(struct link *link)
{
	struct stripe *stripe = stripe_of(link);
	uint64_t others = stripe->present & ~(1 | BIT(stripe->reading));

	return others ? take_out(stripe, (uint64_t)__builtin_ctzll(others)) : NULL;
}
