#include "drivers/soft/progress/linger.h"

#include "base/clock.h"
#include "base/settings.h"
#include "drivers/soft/device/control.h"

#include <stdlib.h>

/* Past this, peers that never close cannot make us hold more. */
enum { MAX_LINGERING = 1024 };

struct lingerer {
	struct actor actor;
	struct link *link;
	uint64_t deadline;
	bool has_output;
};

static atomic_uint lingering, with_output;

void linger_start(void)
{
	lingering = with_output = 0;
}

bool linger_has_output(void)
{
	return with_output;
}

/* For a link that has not finished. One in memory waits for nothing but room. */
static bool holds_output(const struct link *link)
{
	return link->in_memory || (link->events & EPOLLOUT);
}

static void note_output(struct lingerer *lingerer, bool has_output)
{
	if (has_output != lingerer->has_output)
		with_output += has_output ? 1 : -1U;
	lingerer->has_output = has_output;
}

static void lingerer_run(struct actor *actor, uint32_t events)
{
	struct lingerer *lingerer = CONTAINER_OF(actor, struct lingerer, actor);
	struct link *link = lingerer->link;
	uint64_t now = clock_now();

	if (!link)
		return;
	link->ops->on_event(link, events, now);
	if (now < lingerer->deadline && link->ops->finish(link) == LINK_AGAIN &&
	    !actor_watch(actor, link->fd, link->events)) {
		note_output(lingerer, holds_output(link));
		actor_wake_by(actor, earlier_deadline(lingerer->deadline, link->deadline));
		return;
	}
	actor_stop(actor);
	link->ops->destroy(link);
	lingerer->link = NULL;
	note_output(lingerer, false);
	lingering--;
	actor_unref(actor);
}

static void lingerer_free(struct actor *actor)
{
	free(CONTAINER_OF(actor, struct lingerer, actor));
}

void linger(struct link *link)
{
	static const struct actor_ops ops = {.run = lingerer_run, .free = lingerer_free};
	bool finished = link->ops->finish(link) != LINK_AGAIN;
	struct lingerer *lingerer =
		finished || lingering >= MAX_LINGERING ? NULL : calloc(1, sizeof *lingerer);

	if (!lingerer) {
		link->ops->destroy(link);
		return;
	}
	lingering++;
	actor_init(&lingerer->actor, &ops, control_loop());
	lingerer->link = link;
	lingerer->deadline = clock_now() + settings()->peer_timeout_ms * MILLISECOND;
	note_output(lingerer, holds_output(link));
	link->owner = &lingerer->actor;
	actor_kick(&lingerer->actor);
}
