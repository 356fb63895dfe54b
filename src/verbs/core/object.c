/* The life of an object within its context. */
#include "verbs/core/objects.h"

#include <assert.h>
#include <stdlib.h>

void *face_allocate(const char *verb, size_t size)
{
	void *memory = calloc(1, size);

	if (!memory)
		face_refuse(verb, ENOMEM, "out of memory");
	return memory;
}

void *face_discard(void *memory)
{
	int error = errno;

	free(memory);
	errno = error;
	return NULL;
}

uint32_t object_add(struct object *object, struct ibv_context *context, enum object_kind kind)
{
	pthread_mutex_lock(&face_lock);
	*object = (struct object){.context = context_of(context), .generation = face_generation};
	list_append(&object->context->objects[kind], &object->link);
	uint32_t handle = ++registry.last_handle;
	pthread_mutex_unlock(&face_lock);
	return handle;
}

void object_swap_parent(struct object *object, struct object *old, struct object *parent)
{
	size_t slot = 0;

	while (slot < OBJECT_PARENTS - 1 && object->parents[slot] != old)
		slot++;
	assert(object->parents[slot] == old);
	pthread_mutex_lock(&face_lock);
	if (old)
		old->users--;
	parent->users++;
	object->parents[slot] = parent;
	pthread_mutex_unlock(&face_lock);
}

int object_retire(const char *verb, struct object *object)
{
	if (check_alive(verb, object))
		return errno;
	if (object_is_inherited(object))
		return 0;
	pthread_mutex_lock(&face_lock);
	unsigned users = object->users;
	if (!users) {
		struct acknowledgement_wait wait = {verb, "ibv_ack_async_event", &face_acknowledged,
						    &face_lock, .taker = object->event_taker};

		object->retired = true;
		async_drop_locked(object->context, object);
		while (object->unacknowledged && !object->context->closing)
			await_acknowledgement(&wait, object->unacknowledged);
	}
	pthread_mutex_unlock(&face_lock);
	if (!users)
		return 0;
	return face_refuse(verb, EBUSY, "it is still in use by %u other object%s", users,
			   PLURAL(users));
}

int object_remove(const char *verb, struct object *object, roi_status status)
{
	if (object_is_inherited(object))
		return 0;
	pthread_mutex_lock(&face_lock);
	if (status)
		object->retired = false;
	else
		list_remove(&object->link);
	for (size_t i = 0; !status && i < OBJECT_PARENTS && object->parents[i]; i++)
		object->parents[i]->users--;
	pthread_mutex_unlock(&face_lock);
	return face_result(verb, status);
}
