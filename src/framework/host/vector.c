#include "framework/host/vector.h"

#include "base/loop.h"
#include "base/mutex.h"
#include "base/settings.h"
#include "framework/core/device.h"
#include "framework/core/sized.h"
#include "framework/host/trigger.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_GROUPS = 16, MAX_VECTORS = 1024, MAX_AUTOMATIC_VECTORS = 16 };

struct group {
	char name[ROI_NAME_SIZE];
	uint32_t first_id, count;
	cpu_set_t cpus;
	atomic_uint turn;
};

/* Its handle is a number that is never used again, so a freed one is known for what it is. */
struct sched {
	struct object object;
	struct list allocated;
	uintptr_t handle;
	struct group *group;
};

/* The plan is fixed before the first client attaches. */
static struct group groups[1 + MAX_GROUPS];
static uint32_t group_count, planned_vectors;

static pthread_mutex_t vector_lock = PTHREAD_MUTEX_INITIALIZER;
static struct roi_loop *created[MAX_VECTORS];
static _Atomic(struct roi_loop *) started[MAX_VECTORS];
static struct list scheds = {&scheds, &scheds};
static uintptr_t last_sched_handle;

void vectors_forget(void)
{
	pthread_mutex_init(&vector_lock, NULL);
	memset(created, 0, planned_vectors * sizeof(void *));
	for (uint32_t i = 0; i < planned_vectors; i++)
		atomic_store(&started[i], NULL);
	list_init(&scheds);
	triggers_forget();
	planned_vectors = 0;
}

static struct group *find_group(const char *name)
{
	for (uint32_t i = 0; i < group_count; i++)
		if (!strcmp(groups[i].name, name))
			return &groups[i];
	return NULL;
}

/* Reads `prefix` and a number below `limit`, and moves past them. */
static bool read_number(const char **text, char prefix, uint32_t limit, uint32_t *number)
{
	char *end;

	if (**text != prefix || !isdigit((unsigned char)(*text)[1]))
		return false;

	unsigned long value = strtoul(*text + 1, &end, 10);
	if (value >= limit)
		return false;
	*number = (uint32_t)value;
	*text = end;
	return true;
}

/* Reads NAME=COUNT[@CPU[-CPU]]. */
static bool read_group(const char **text, struct group *group)
{
	size_t length = strcspn(*text, "=,");
	uint32_t first, last;

	snprintf(group->name, sizeof(group->name), "%.*s", (int)length, *text);
	*text += length;
	if (!length || length >= ROI_NAME_SIZE || !read_number(text, '=', MAX_VECTORS, &group->count))
		return false;
	group->cpus = groups[0].cpus;
	if (read_number(text, '@', CPU_SETSIZE, &first)) {
		if (!read_number(text, '-', CPU_SETSIZE, &last))
			last = first;
		for (uint32_t cpu = 0; cpu < CPU_SETSIZE; cpu++)
			if (cpu < first || cpu > last)
				CPU_CLR(cpu, &group->cpus);
	}
	return group->count && (!**text || *(*text)++ == ',');
}

static roi_status add_group(const char **text)
{
	const struct group *previous = &groups[group_count - 1];
	struct group *group = &groups[group_count];
	const char *start = *text;

	if (group_count > MAX_GROUPS)
		return fail(ROI_BAD_SETTING, "ROI_SCHED_GROUPS: more than %d groups", MAX_GROUPS);
	if (!read_group(text, group))
		return fail(ROI_BAD_SETTING,
			    "ROI_SCHED_GROUPS: \"%.64s\" is not NAME=COUNT or NAME=COUNT@CPU[-CPU]",
			    start);
	if (find_group(group->name))
		return fail(ROI_BAD_SETTING, "ROI_SCHED_GROUPS: there is a group \"%s\" already",
			    group->name);
	if (!CPU_COUNT(&group->cpus))
		return fail(ROI_BAD_SETTING, "ROI_SCHED_GROUPS: this process may use no CPU of \"%s\"",
			    group->name);
	group->first_id = previous->first_id + previous->count;
	group_count++;
	return ROI_OK;
}

roi_status vectors_plan(void)
{
	struct group *standard = &groups[0];

	if (planned_vectors)
		return ROI_OK;
	*standard = (struct group){.name = "default", .first_id = 1, .count = settings()->vectors};
	group_count = 1;
	standard->cpus = *process_cpus();
	if (!standard->count)
		standard->count = (uint32_t)MIN(CPU_COUNT(&standard->cpus), MAX_AUTOMATIC_VECTORS);
	for (const char *text = settings()->sched_groups; *text;)
		TRY(add_group(&text));

	const struct group *last = &groups[group_count - 1];
	uint32_t total = last->first_id + last->count - 1;
	if (total > MAX_VECTORS)
		return fail(ROI_BAD_SETTING,
			    "ROI_VECTORS and ROI_SCHED_GROUPS ask for %u vectors, and the limit is %d",
			    total, MAX_VECTORS);
	planned_vectors = total;
	return ROI_OK;
}

uint32_t vector_count(void)
{
	return planned_vectors;
}

roi_status vector_check(uint32_t handler_id)
{
	if (handler_id < 1 || handler_id > planned_vectors)
		return fail(ROI_CQ_HID_INVALID, "handler id %u is not within 1 to %u", handler_id,
			    planned_vectors);
	return ROI_OK;
}

static const struct group *group_of(uint32_t handler_id)
{
	const struct group *group = groups;

	while (handler_id >= group->first_id + group->count)
		group++;
	return group;
}

static struct roi_loop *start_vector(uint32_t handler_id)
{
	struct roi_loop **loop = &created[handler_id - 1];
	char name[ROI_NAME_SIZE];

	snprintf(name, sizeof(name), "roi-vector-%u", handler_id);
	if (!*loop && !(*loop = loop_create(name, &group_of(handler_id)->cpus))) {
		fail(ROI_NO_RESOURCES, "out of memory for vector %u", handler_id);
		return NULL;
	}

	int error = loop_start(*loop);
	if (error) {
		fail_errno(error, "cannot start vector %u", handler_id);
		return NULL;
	}
	atomic_store(&started[handler_id - 1], *loop);
	return *loop;
}

struct roi_loop *vector_loop(uint32_t handler_id)
{
	if (vector_check(handler_id))
		return NULL;

	struct roi_loop *loop = atomic_load(&started[handler_id - 1]);
	if (!loop) {
		pthread_mutex_lock(&vector_lock);
		loop = start_vector(handler_id);
		pthread_mutex_unlock(&vector_lock);
	}
	return loop;
}

roi_status roi_handler_query(roi_device *device, uint32_t handler_id, roi_handler_attr *attr)
{
	TRY(object_check(device, KIND_DEVICE));
	TRY(vector_check(handler_id));

	const struct group *group = group_of(handler_id);
	struct roi_loop *loop = vector_loop(handler_id);
	if (!loop)
		return ROI_NO_RESOURCES;

	roi_handler_attr found =
		ROI_STRUCT(roi_handler_attr, .device = device, .thread_id = loop_thread_id(loop));
	TRY(trigger_fd(loop, &found.fd));

	cpu_set_t cpus;
	/* The program may have moved the thread. */
	if (sched_getaffinity(found.thread_id, sizeof(cpus), &cpus) < 0)
		cpus = group->cpus;
	for (size_t cpu = 0; cpu < 64 * COUNT_OF(found.cpus); cpu++)
		found.cpus[cpu / 64] |= (uint64_t)(CPU_ISSET(cpu, &cpus) != 0) << (cpu % 64);
	memcpy(found.group, group->name, sizeof(found.group));
	return SIZED_WRITE(attr, &found);
}

roi_status roi_cq_sched_create(roi_device *device, const char *name, uint32_t flags,
			       roi_cq_sched **sched)
{
	struct sched *made;

	TRY(object_check(device, KIND_DEVICE));
	CHECK_GIVEN(name);
	CHECK_GIVEN(sched);
	if (flags != ROI_CQS_EXACT_SCHED_GROUP && flags != ROI_CQS_SCHED_GROUP)
		return fail(ROI_INVALID,
			    "`flags` must be ROI_CQS_EXACT_SCHED_GROUP or ROI_CQS_SCHED_GROUP");

	struct group *group = find_group(name);
	if (!group && flags == ROI_CQS_EXACT_SCHED_GROUP)
		return fail(ROI_CQ_NO_SCHED_GROUP, "ROI_SCHED_GROUPS reserves no group \"%.64s\"",
			    name);
	TRY(object_create(&made, sizeof(*made), KIND_SCHED, device));
	made->group = group ? group : &groups[0];
	pthread_mutex_lock(&vector_lock);
	made->handle = ++last_sched_handle;
	list_append(&scheds, &made->allocated);
	*sched = (roi_cq_sched *)made->handle; /* NOLINT(performance-no-int-to-ptr) */
	pthread_mutex_unlock(&vector_lock);
	return ROI_OK;
}

static struct sched *find_sched(const roi_device *device, const roi_cq_sched *handle)
{
	ASSERT_LOCKED(&vector_lock);
	LIST_EACH(node, &scheds) {
		struct sched *sched = CONTAINER_OF(node, struct sched, allocated);

		if (sched->handle == (uintptr_t)handle && sched->object.device == device)
			return sched;
	}
	fail(ROI_CQ_SCHED_INVALID, "the scheduling handle was freed, or is not this device's");
	return NULL;
}

roi_status roi_cq_sched_destroy(roi_device *device, roi_cq_sched *sched)
{
	if (object_is_inherited(device))
		return ROI_OK;
	TRY(object_check(device, KIND_DEVICE));
	pthread_mutex_lock(&vector_lock);
	struct sched *found = find_sched(device, sched);
	if (found)
		list_remove(&found->allocated);
	pthread_mutex_unlock(&vector_lock);
	if (!found)
		return ROI_CQ_SCHED_INVALID;
	object_destroy(&found->object);
	return ROI_OK;
}

roi_status vector_take_turn(const roi_device *device, const roi_cq_sched *sched, uint32_t *handler_id)
{
	struct group *group = &groups[0];

	if (sched) {
		pthread_mutex_lock(&vector_lock);
		const struct sched *found = find_sched(device, sched);
		group = found ? found->group : NULL;
		pthread_mutex_unlock(&vector_lock);
	}
	if (!group)
		return ROI_CQ_SCHED_INVALID;
	*handler_id = group->first_id + atomic_fetch_add(&group->turn, 1) % group->count;
	return ROI_OK;
}
