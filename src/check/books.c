/* The lock on the books, the records of objects, and leaks. */
#include "check/books.h"

#include "base/log.h"

#include <search.h>
#include <stdlib.h>

struct books books;
struct checker_host host;

static pthread_mutex_t mutex;
static int holders_cancellation;
/* Read inside free(), where the usual model may allocate. */
static __thread bool holding __attribute__((tls_model("initial-exec")));

void books_start(void)
{
	pthread_mutex_init(&mutex, NULL);
	books = (struct books){.inspecting = PTHREAD_MUTEX_INITIALIZER};
	list_init(&books.objects);
	list_init(&books.regions);
	list_init(&books.past_regions);
	list_init(&books.queue_pairs);
	list_init(&books.cm_events);
	list_init(&books.sources);
	list_init(&books.sinks);
	findings_forget();
}

void books_lock(void)
{
	holding = true;
	pthread_mutex_lock(&mutex);
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &holders_cancellation);
}

void books_unlock(void)
{
	int cancellation = holders_cancellation;

	pthread_mutex_unlock(&mutex);
	holding = false;
	pthread_setcancelstate(cancellation, NULL);
}

bool books_are_mine(void)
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

void *books_allocate(size_t size)
{
	return or_give_up(calloc(1, size));
}

void books_index(const void *item, void **tree, int (*compare)(const void *, const void *))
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
	struct record *record = books_allocate(size);

	record->noun = noun;
	record->created = created;
	list_append(&books.objects, &record->link);
	*host.record_of(handle) = record;
	return record;
}

void record_destroy(struct record *record)
{
	if (!record)
		return;
	books_lock();
	list_remove(&record->link);
	free(record);
	books_unlock();
}

void report_leaks(void)
{
	LIST_EACH(node, &books.objects) {
		const struct record *record = CONTAINER_OF(node, struct record, link);

		report(WARNING("leak", {"created", record->created}), "%s still exists at exit",
		       record->noun);
	}
}
