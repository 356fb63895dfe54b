#include "framework/host/trigger.h"

#include "base/error.h"
#include "base/fd.h"
#include "base/util.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>

struct trigger {
	struct actor actor;
	struct list node;
	int fd;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list triggers = {&triggers, &triggers}, queues = {&queues, &queues};

void triggers_forget(void)
{
	pthread_mutex_init(&lock, NULL);
	list_init(&triggers);
	list_init(&queues);
}

void triggered_add(struct triggered *queue, struct actor *actor, atomic_uint *calls)
{
	*queue = (struct triggered){.actor = actor, .calls = calls};
	pthread_mutex_lock(&lock);
	list_append(&queues, &queue->node);
	pthread_mutex_unlock(&lock);
}

void triggered_remove(struct triggered *queue)
{
	pthread_mutex_lock(&lock);
	list_remove(&queue->node);
	pthread_mutex_unlock(&lock);
}

static void fire(struct actor *actor, uint32_t events)
{
	eventfd_t writes;

	if (!events || eventfd_read(CONTAINER_OF(actor, struct trigger, actor)->fd, &writes))
		return;
	pthread_mutex_lock(&lock);
	LIST_EACH(node, &queues) {
		struct triggered *queue = CONTAINER_OF(node, struct triggered, node);

		if (queue->actor->loop == actor->loop) {
			atomic_fetch_add(queue->calls, 1);
			actor_kick(queue->actor);
		}
	}
	pthread_mutex_unlock(&lock);
}

/* NULL with errno. */
static struct trigger *find_or_make(struct roi_loop *loop)
{
	/* It keeps its first reference, so it is never freed. */
	static const struct actor_ops ops = {.run = fire};

	LIST_EACH(node, &triggers)
		if (CONTAINER_OF(node, struct trigger, node)->actor.loop == loop)
			return CONTAINER_OF(node, struct trigger, node);

	struct trigger *trigger = calloc(1, sizeof(*trigger));

	if (!trigger)
		return NULL;
	actor_init(&trigger->actor, &ops, loop);
	trigger->fd = FD_SHARE(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));

	int error = trigger->fd < 0 ? errno : actor_watch(&trigger->actor, trigger->fd, EPOLLIN);

	if (error) {
		fd_close(trigger->fd);
		free(trigger);
		errno = error;
		return NULL;
	}
	list_append(&triggers, &trigger->node);
	return trigger;
}

roi_status trigger_fd(struct roi_loop *loop, int *fd)
{
	pthread_mutex_lock(&lock);
	const struct trigger *trigger = find_or_make(loop);
	pthread_mutex_unlock(&lock);
	if (!trigger)
		return fail_errno(errno, "cannot make a vector's eventfd");
	*fd = fd_number(trigger->fd);
	return ROI_OK;
}
