#include "drivers/soft/progress/guest.h"

#include "drivers/soft/device/control.h"

#include <stdlib.h>

/* A lane's lock, which its guests keep when they leave. */
struct shared_lock {
	struct lock lock;
	atomic_uint users;
	/* A source has moved on to another, and a thread that read the old pointer may yet take this.
	 * So it is never freed, but used again. */
	atomic_bool was_left;
	struct shared_lock *next;
};

static struct {
	struct lock lock;
	struct shared_lock *first;
} unused;

void guests_start(void)
{
	unused.lock = (struct lock){0};
	unused.first = NULL;
}

static struct shared_lock *shared_of(struct lock *lock)
{
	return CONTAINER_OF(lock, struct shared_lock, lock);
}

static struct shared_lock *make_lock(void)
{
	lock_take(&unused.lock);

	struct shared_lock *shared = unused.first;

	if (shared)
		unused.first = shared->next;
	lock_release(&unused.lock);
	if (!shared && (shared = calloc(1, sizeof *shared)))
		shared->lock.may_bias = true;
	if (shared)
		shared->users = 1;
	return shared;
}

static void drop_lock(struct shared_lock *shared)
{
	if (--shared->users)
		return;
	if (!shared->was_left) {
		free(shared);
		return;
	}
	lock_take(&unused.lock);
	shared->next = unused.first;
	unused.first = shared;
	lock_release(&unused.lock);
}

void guest_drop_lock(struct progress_source *source)
{
	if (source->lock != &source->own_lock)
		drop_lock(shared_of(source->lock));
}

bool host_init(struct progress_host *host, const struct progress_ops *ops, struct roi_loop *loop)
{
	struct shared_lock *shared = make_lock();

	if (!shared)
		return false;
	progress_init(&host->source, ops, loop);
	host->source.lock = &shared->lock;
	list_init(&host->ready);
	list_init(&host->blocked);
	return true;
}

/* Only the holder of the control lock has two lanes' locks at once, so their order is free. */
static void exchange_lock(struct progress_source *guest, struct lock *to)
{
	struct lock *from = guest->lock;

	assert(control_is_mine());
	lock_take(to);
	shared_of(to)->users++;
	guest->lock = to;
	lock_release(from);
	if (from == &guest->own_lock)
		return;
	shared_of(from)->was_left = true;
	drop_lock(shared_of(from));
}

void guest_join(struct progress_source *guest, struct progress_source *host)
{
	if (guest->lock != host->lock)
		exchange_lock(guest, host->lock);
	guest->host = host;
	host_of(guest)->guests++;
	if (host->actor.loop == control_loop())
		actor_move(&host->actor, guest->actor.loop);
}

void guest_leave(struct progress_source *guest)
{
	list_remove(&guest->in_host);
	host_of(guest)->guests--;
	guest->host = guest;
}

void guest_enlist(struct progress_source *guest)
{
	struct progress_host *host = host_of(guest);
	struct progress_source *source = &host->source;
	bool is_blocked = guest->output == OUTPUT_BLOCKED;

	if (list_is_linked(&guest->in_host) && guest->is_in_blocked != is_blocked)
		list_remove(&guest->in_host);
	if (!list_is_linked(&guest->in_host))
		list_append(is_blocked ? &host->blocked : &host->ready, &guest->in_host);
	guest->is_in_blocked = is_blocked;
	source->unfinished |= guest->unfinished;
	source->owes_ack |= guest->owes_ack;
	guest->unfinished = false;
	if (guest->output == OUTPUT_GATHERING && source->output == OUTPUT_IDLE)
		progress_set_output(source, OUTPUT_GATHERING);
	atomic_store_explicit(&source->has_work, true, memory_order_relaxed);
}
