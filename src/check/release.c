/* Memory that the program frees or unmaps while it is registered. */
#include "check/hooks/release.h"

#include "check/records.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdatomic.h>

enum { GRANULE_BITS = 14, GRANULES = 1 << 16 };

/* How many regions touch the addresses that fold onto each granule, so that most calls of free()
 * need no lock. A child of fork() keeps its parent's counts, which only costs it time. */
static atomic_int coverage[GRANULES];

static size_t granules_in(struct range memory)
{
	uintptr_t last = memory.start + memory.length - 1;

	return memory.length
		       ? MIN((last >> GRANULE_BITS) - (memory.start >> GRANULE_BITS) + 1, GRANULES)
		       : 0;
}

static atomic_int *granule(struct range memory, size_t index)
{
	return &coverage[((memory.start >> GRANULE_BITS) + index) % GRANULES];
}

void release_watch(struct range memory, int change)
{
	for (size_t i = granules_in(memory); i-- > 0;)
		atomic_fetch_add_explicit(granule(memory, i), change, memory_order_relaxed);
}

static bool may_be_registered(struct range memory)
{
	for (size_t i = granules_in(memory); i-- > 0;)
		if (atomic_load_explicit(granule(memory, i), memory_order_relaxed))
			return true;
	return false;
}

static struct request *user_of(const struct region *region, struct range memory)
{
	struct request *request = request_touching(&records.sources, memory);

	return request || !region->was_sink ? request : request_touching(&records.sinks, memory);
}

static bool holds_whole(struct range memory, const struct region *region)
{
	return region->memory.start >= memory.start &&
	       region->memory.start - memory.start + region->memory.length <= memory.length;
}

/* Registration caches cover whole pages of the heap, so freeing a part of a region means nothing
 * unless a request uses that part. */
static bool matters(const struct region *region, struct range memory, bool unmaps)
{
	return !region->on_demand && ranges_overlap(region->memory, memory) &&
	       (unmaps || (holds_whole(memory, region) && !region->freed) || user_of(region, memory));
}

static bool matters_to_any(struct range memory, bool unmaps)
{
	LIST_EACH(node, &records.regions)
		if (matters(CONTAINER_OF(node, struct region, link), memory, unmaps))
			return true;
	return false;
}

/* Nothing may ever come for a receive, and no completion tells when an unsignalled request is done. */
static void report_use(const struct region *region, const struct request *request, struct range memory,
		       struct place release)
{
	struct finding *finding = WARNING("memory-in-use", release, {"posted", request->posted},
					  {"registered", region->record.created});

	if (request->signalled && request->opcode != ROI_OP_RECEIVE)
		finding->grade = GRADE_ERROR;
	report(finding, "%" PRIu64 " bytes at %#" PRIxPTR " are %s while %s uses them", memory.length,
	       memory.start, release.event, request_text(request).text);
}

static void note_release(struct region *region, struct range memory, bool unmaps,
			 const struct stack *stack)
{
	struct place release = {unmaps ? "unmapped" : "freed", stack};
	struct request *request = user_of(region, memory);

	if (request)
		report_use(region, request, memory, release);
	else
		report(WARNING("stale-region", release, {"registered", region->record.created}),
		       "%" PRIu64 " bytes at %#" PRIxPTR " are %s while key %#x (%" PRIu64
		       " bytes at %#" PRIxPTR ") still gives access to them",
		       memory.length, memory.start, release.event, region->name.number,
		       region->memory.length, region->memory.start);
	if (unmaps) {
		region->unmapped = stack;
		region->hole = memory;
	} else if (holds_whole(memory, region)) {
		region->freed = stack;
	}
}

static void observe(uintptr_t start, size_t length, bool unmaps)
{
	struct range memory = {start, length};

	if (records_lock_is_mine() || !may_be_registered(memory))
		return;
	records_lock();
	bool of_interest = matters_to_any(memory, unmaps);
	records_unlock();
	if (!of_interest)
		return;

	const struct stack *stack = stack_here();

	records_lock();
	LIST_EACH(node, &records.regions) {
		struct region *region = CONTAINER_OF(node, struct region, link);

		if (matters(region, memory, unmaps))
			note_release(region, memory, unmaps, stack);
	}
	for (struct request *request; (request = request_touching(&records.sources, memory));)
		list_remove(&request->use);
	records_unlock();
}

void release_start(void)
{
	release_observer *_Atomic *observer = dlsym(RTLD_DEFAULT, RELEASE_OBSERVER_SYMBOL);

	if (observer)
		*observer = observe;
	else
		dlerror();
}
