/* A context's own state, which a child of fork() starts anew. */
#include "base/fd.h"
#include "base/mutex.h"
#include "verbs/core/objects.h"

#include <fcntl.h>
#include <sys/eventfd.h>

/* Programs expect the command descriptor to be valid, though nothing answers on it. */
static int open_descriptors(struct ibv_context *context)
{
	context->async_fd = FD_SHARE(eventfd(0, EFD_CLOEXEC));
	if (context->async_fd < 0)
		return errno;
	context->cmd_fd = FD_SHARE(open("/dev/null", O_RDONLY | O_CLOEXEC));
	if (context->cmd_fd < 0 && errno == ENOENT) /* as after chroot() */
		context->cmd_fd = FD_SHARE(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
	if (context->cmd_fd < 0) {
		fd_close(context->async_fd);
		return errno;
	}
	return 0;
}

static int start_locked(struct context *context)
{
	int error = open_descriptors(&context->verbs.context);

	ASSERT_LOCKED(&face_lock);
	if (error)
		return face_refuse("ibv_open_device", error, "no descriptor: %s", strerror(error));
	for (int kind = 0; kind < KINDS; kind++)
		list_init(&context->objects[kind]);
	list_init(&context->events);
	context->holders = 1;
	context->event_waiters = 0;
	sem_init(&context->event_posted, 0, 0);
	context->generation = face_generation;
	list_append(&registry.contexts, &context->link);
	return 0;
}

roi_device *context_device(struct ibv_context *context)
{
	if (!face_device(0))
		return NULL;

	roi_device *device = device_of(context)->handle;

	if (!device) {
		errno = ENODEV;
		return NULL;
	}
	pthread_mutex_lock(&face_lock);
	if (context_of(context)->generation != face_generation && start_locked(context_of(context)))
		device = NULL;
	pthread_mutex_unlock(&face_lock);
	return device;
}

void context_drop(void *context)
{
	if (!--((struct context *)context)->holders)
		face_discard(context);
}
