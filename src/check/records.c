/* The records' lock and memory, the record that every object has, and leaks. */
#include "check/records.h"

#include "base/log.h"

#include <search.h>
#include <stdlib.h>

struct records records;
struct checker_host host;

static pthread_mutex_t mutex;
static int holders_cancellation;
/* Read inside free(), where the usual model may allocate. */
static __thread bool holding __attribute__((tls_model("initial-exec")));

void records_start(void)
{
	pthread_mutex_init(&mutex, NULL);
	records = (struct records){.inspecting = PTHREAD_MUTEX_INITIALIZER};
	list_init(&records.objects);
	list_init(&records.regions);
	list_init(&records.past_regions);
	list_init(&records.queue_pairs);
	list_init(&records.cm_events);
	list_init(&records.sources);
	list_init(&records.sinks);
	findings_forget();
}

void records_lock(void)
{
	holding = true;
	pthread_mutex_lock(&mutex);
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &holders_cancellation);
}

void records_unlock(void)
{
	int cancellation = holders_cancellation;

	pthread_mutex_unlock(&mutex);
	holding = false;
	pthread_setcancelstate(cancellation, NULL);
}

bool records_lock_is_mine(void)
{
	return holding;
}

static void *or_give_up(void *memory)
{
	if (!memory) {
		log_error("check: out of memory");
		abort();
	}
	return memory;
}

void *records_allocate(size_t size)
{
	return or_give_up(calloc(1, size));
}

void records_index(const void *item, void **tree, int (*compare)(const void *, const void *))
{
	*(const void **)or_give_up(tsearch(item, tree, compare)) = item;
}

int compare_names(const void *a, const void *b)
{
	const struct name *first = a, *second = b;

	if (first->driver != second->driver)
		return (uintptr_t)first->driver < (uintptr_t)second->driver ? -1 : 1;
	return (first->number > second->number) - (first->number < second->number);
}

void *record_create(const void *handle, size_t size, const char *noun, const struct stack *created)
{
	struct record *record = records_allocate(size);

	assert(records_lock_is_mine());
	record->noun = noun;
	record->created = created;
	list_append(&records.objects, &record->link);
	*host.record_of(handle) = record;
	return record;
}

void record_destroy(struct record *record)
{
	if (!record)
		return;
	records_lock();
	list_remove(&record->link);
	free(record);
	records_unlock();
}

void report_leaks(void)
{
	LIST_EACH(node, &records.objects) {
		const struct record *record = CONTAINER_OF(node, struct record, link);

		report(WARNING("leak", {"created", record->created}), "%s still exists at exit",
		       record->noun);
	}
}
