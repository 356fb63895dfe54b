/* The table through which incoming calls find their resuming stream. */
#include "base/fd.h"
#include "base/lock.h"
#include "stream/resume_state.h"
#include "wire/bytes.h"

enum { BUCKETS = 256 };

static struct {
	struct lock lock;
	struct list buckets[BUCKETS];
} table;

/* The fork generation plus one for which the table was last emptied. */
static atomic_uint table_generation;

static void lock_table(void)
{
	static struct lock starting;

	if (table_generation != fork_generation + 1) {
		lock_take(&starting);
		if (table_generation != fork_generation + 1) {
			table.lock = (struct lock){0};
			for (size_t i = 0; i < BUCKETS; i++)
				list_init(&table.buckets[i]);
			table_generation = fork_generation + 1;
		}
		lock_release(&starting);
	}
	lock_take(&table.lock);
}

bool resume_same_secret(const uint8_t *a, const uint8_t *b, size_t length)
{
	uint8_t difference = 0;

	for (size_t i = 0; i < length; i++)
		difference |= a[i] ^ b[i];
	return !difference;
}

void resume_enter_table(struct resume *resume)
{
	lock_table();
	list_append(&table.buckets[resume->agreement.own.id[0]], &resume->in_table);
	lock_release(&table.lock);
}

void resume_set_holder(struct resume *resume, struct actor *holder)
{
	struct actor *old = resume->holder;

	if (holder)
		actor_ref(holder);
	lock_table();
	resume->holder = holder;
	lock_release(&table.lock);
	if (old)
		actor_unref(old);
}

struct stream *resume_take_waiting_call(struct resume *resume, uint32_t *epoch)
{
	lock_table();

	struct stream *call = resume->call;

	*epoch = resume->call_epoch;
	resume->call = NULL;
	lock_release(&table.lock);
	return call;
}

void resume_leave_table(struct resume *resume)
{
	uint32_t epoch;

	lock_table();
	list_remove(&resume->in_table);
	lock_release(&table.lock);

	struct stream *call = resume_take_waiting_call(resume, &epoch);

	if (call)
		call->ops->close(call, true);
}

static struct resume *find(const uint8_t *id)
{
	LIST_EACH(node, &table.buckets[id[0]]) {
		struct resume *resume = CONTAINER_OF(node, struct resume, in_table);

		if (resume_same_secret(resume->agreement.own.id, id, RESUME_ID_SIZE))
			return resume;
	}
	return NULL;
}

void resume_unwatch(struct stream *lower)
{
	struct actor *watcher = lower->watcher ? *lower->watcher : NULL;

	if (watcher)
		actor_watch(watcher, -1, 0);
	lower->watcher = NULL;
}

/* Of two calls, the later one stays unless it is for an older path. Returns the other. */
static struct stream *leave_call(struct resume *resume, struct stream *call, uint32_t epoch)
{
	struct stream *waiting = resume->call;

	resume_unwatch(call);
	if (waiting && (int32_t)(epoch - resume->call_epoch) < 0)
		return call;
	resume->call_epoch = epoch;
	resume->call = call;
	if (resume->holder)
		actor_kick(resume->holder);
	return waiting;
}

const char *resume_take_call(struct stream *lower, const uint8_t *call, size_t length)
{
	const char *refusal = NULL;
	struct stream *spare = NULL;

	if (length < RESUME_CALL_SIZE)
		return "its call to resume a connection is too short";
	lock_table();

	struct resume *resume = find(call);

	if (!resume)
		refusal = "it asked to resume a connection with a token that names none";
	else if (!resume_is_same_peer(resume, lower))
		refusal = "it asked to resume a connection that another identity made";
	else
		spare = leave_call(resume, lower, get_be32(call + RESUME_ID_SIZE));
	lock_release(&table.lock);
	if (spare)
		spare->ops->close(spare, true);
	return refusal;
}
