/* The checker's records: one of each object and of each request that has not completed.
 *
 * One lock guards them. Drivers and free() call in with their own locks held, so no driver is called
 * and no stack is taken under it. Whoever inspects a queue pair that is not its caller's holds
 * `inspecting` first, which keeps every queue pair from being destroyed. */
#pragma once

#include "base/checker.h"
#include "base/list.h"
#include "base/mutex.h"
#include "check/finding.h"

/* What every object's record starts with. */
struct record {
	struct list link; /* in records.objects */
	const char *noun;
	const struct stack *created;
};

/* Keys and queue pair numbers are unique within a driver's device. */
struct name {
	const roi_driver_ops *driver;
	uint32_t number;
};

struct range {
	uintptr_t start;
	uint64_t length;
};

struct region {
	struct record record;
	struct name name; /* by its local key */
	struct list link; /* in records.regions, or else records.past_regions */
	uint32_t remote_key;
	struct range memory;
	uint64_t iova;
	uint32_t access;
	bool on_demand;
	bool was_sink; /* of any request so far */
	struct range hole;
	const struct stack *freed, *unmapped, *deregistered;
};

struct completion_queue {
	struct record record;
	uint32_t entries;
	uint64_t owed;		/* to signalled sends and to receives, those of shared queues apart */
	struct list xrc_queues; /* their completions name a queue pair that does not know them */
};

struct work_queue {
	pthread_mutex_t posting; /* keeps `requests` in the driver's order */
	struct list requests;
	struct completion_queue *cq;
	const roi_driver_ops *driver;
	uint32_t qp_number; /* 0 for a shared queue */
	bool stopped;	    /* the device is known to have let go of the buffers */
};

struct shared_queue {
	struct record record;
	struct work_queue receives;
	struct list xrc_link;
};

struct queue_pair {
	struct record record;
	struct name name;
	struct list link; /* in records.queue_pairs, which changes under `inspecting` too */
	roi_qp *handle;
	bool signals_all;
	bool forbids_reads; /* the program has set its read depth to 0 */
	struct work_queue sends, receives;
	struct shared_queue *shared;
	uint64_t next_message; /* counts as the driver's `messages_sent` does */
	struct stall {
		uint64_t since, progress;
		bool reported;
	} sending, receiving;
};

/* A scatter entry, and the memory that it means. That is empty unless a known region covers it. */
struct piece {
	uint32_t key;
	struct range memory;
};

struct request {
	struct list link;
	struct list use; /* in records.sources or records.sinks, or in neither */
	struct work_queue *queue;
	const struct stack *posted;
	uint64_t id, length, message;
	roi_opcode opcode;
	bool signalled;
	bool is_being_posted;
	bool was_verified; /* and so has left records.sources, though it may not have been sent */
	uint32_t checksum;
	uint32_t count;
	struct piece pieces[];
};

extern struct records {
	pthread_mutex_t inspecting;
	struct list objects, regions, past_regions, queue_pairs, cm_events;
	struct list sources; /* requests whose buffers must stay as they are */
	struct list sinks;   /* requests whose buffers the device may write */
	void *stacks, *regions_by_key, *queue_pairs_by_number; /* search trees */
	unsigned past_region_count, peer_writable_regions;
	bool has_watcher;
} records;

extern struct checker_host host;

#define DRIVER(handle) host.driver_of(handle)
#define RECORD(handle) ((handle) ? *host.record_of(handle) : NULL)

static inline bool ranges_overlap(struct range a, struct range b)
{
	return a.length && b.length && (a.start - b.start < b.length || b.start - a.start < a.length);
}

/* records.c */
void records_start(void);
void records_lock(void);
void records_unlock(void);
bool records_lock_is_mine(void);

/* These two end the program if memory has run out, since records with gaps would give false errors. */
void *records_allocate(size_t size);
void records_index(const void *item, void **tree, int (*compare)(const void *, const void *));

int compare_names(const void *a, const void *b);

/* Makes a handle's record, of `size` bytes. */
void *record_create(const void *handle, size_t size, const char *noun, const struct stack *created);

/* Takes the lock itself. */
void record_destroy(struct record *record);
void report_leaks(void);

/* What follows needs the lock, unless it says otherwise. */

/* region.c */
struct region *region_find(const roi_driver_ops *driver, uint32_t local_key);
struct piece piece_of(const struct region *region, const roi_sge *sge);

/* Adds where the key's region was registered, and what has become of it. */
void finding_add_key(struct finding *finding, const roi_driver_ops *driver, uint32_t key);
void regions_wrap(roi_driver_ops *ops);

/* release.c */
void release_start(void);
void release_watch(struct range memory, int change);

/* cm_event.c. Without the lock. */
void cm_events_start(void);

/* request.c */
struct request_text {
	char text[96];
};

/* As in "Send 0x7 of 64 bytes on queue pair 0x1234". */
struct request_text request_text(const struct request *request);
struct request *request_touching(const struct list *uses, struct range memory);
void request_drop(struct request *request);
void work_queue_clear(struct work_queue *queue);

/* The send that the device is working on, or stopped at. NULL if that is not known. */
struct request *request_at_message(struct queue_pair *qp, uint64_t message);
void requests_wrap(roi_driver_ops *ops);

/* source.c */
void source_watch(struct request *request);

/* Reports a change since the post, and stops watching. */
void source_verify(struct request *request);

/* Without the lock. The checker's `sending`. */
void source_sending(roi_qp *handle, uint64_t message, uint64_t id);

/* completion.c */
void completions_wrap(roi_driver_ops *ops);

/* queue.c */
struct queue_pair *queue_pair_find(const roi_driver_ops *driver, uint32_t number);

/* Without the lock. What the driver cannot tell is zero. */
roi_qp_report queue_pair_inspect(const struct queue_pair *qp);
void queues_wrap(roi_driver_ops *ops);

/* stall.c. With `inspecting`, and without the lock. */
void stalls_watch(void);

/* limits.c. Without the lock. */
void limits_check_queue(const struct stack *created, uint32_t sge, uint32_t inline_size);
void limits_check_route(const roi_route *route);
void limits_wrap(roi_driver_ops *ops);

/* module.c. Without the lock: an error, if the driver's refusal is one that no program asks for. */
void report_misuse(roi_status status, const char *kind, const struct stack *stack);
