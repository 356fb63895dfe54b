/* A client's queue of events. Each object holds a slot for every event that it can raise, so raising
 * allocates nothing, and a repeat finds its slot taken. The queue's lock comes after all others. */
#pragma once

#include "base/heap.h"
#include "base/list.h"
#include "framework/core/doorbell.h"
#include "framework/core/object.h"

#include <pthread.h>

enum { EVENT_CODE_BITS = 22, EVENT_DETAIL_BITS = 10 };

struct event_slot {
	uint32_t turn; /* the low bits of the queue's count */
	uint32_t code : EVENT_CODE_BITS;
	uint32_t detail : EVENT_DETAIL_BITS; /* the status, or for ROI_PORT_CHANGE_EVENT the changes */
};

/* A connection's. A request belongs to its listener until its first event is delivered. */
struct event_line {
	struct event_source *source, *listener;
	struct list sibling;
	struct list requests;
};

/* Under the queue's lock. */
struct event_source {
	struct event_queue *queue;
	struct object *object;	 /* NULL for the coming and going of a device */
	const char *device_name; /* or NULL */
	void *context;
	struct event_line *line;  /* or NULL */
	struct event_slot *slots; /* the pending ones come first, oldest first */
	uint8_t slot_count, pending;
	bool muted; /* its events stay out of the queue */
	bool is_queued;
	struct heap_node queued; /* by the turn of its oldest event */
};

struct event_queue {
	pthread_mutex_t lock;
	pthread_cond_t changed;
	struct heap sources;
	uint64_t turns;
	bool has_news;		  /* the doorbell has yet to ring for it */
	struct doorbell doorbell; /* without a handler */
	roi_event_handler *handler;
	void *context;
	/* The dispatcher, and the sources of the event that its handler has. */
	bool dispatching, stopping;
	void *free_on_exit;
	const struct event_source *running[2];
};

roi_status event_queue_open(struct event_queue *queue, roi_event_handler *handler, void *context);

/* Frees `owner`, which holds the queue, as soon as no handler runs. */
void event_queue_close(struct event_queue *queue, void *owner);

roi_status event_queue_get(struct event_queue *queue, uint64_t deadline, roi_event *event);

void event_source_init(struct event_source *source, struct event_queue *queue, struct object *object,
		       struct event_slot *slots, uint8_t slot_count);
void event_source_add_line(struct event_source *source, struct event_line *line);
void event_source_set_context(struct event_source *source, void *context);
bool event_source_is_idle(struct event_source *source);

void event_raise(struct event_source *source, roi_event_code code, uint32_t detail);
void event_raise_request(struct event_source *request, struct event_source *listener);

/* Holds back the source's events, and those of its undelivered requests. Waits for a handler that has
 * one, unless it is the caller. */
void event_source_mute(struct event_source *source);
void event_source_unmute(struct event_source *source);

/* Takes an undelivered request from a listener, in place of its event, or returns NULL. */
struct object *event_take_request(struct event_source *listener);
struct object *event_await_request(struct event_source *listener, uint64_t deadline);

/* Waits for the event that ends a muted connection's attempt, and takes it. */
void event_await_outcome(struct event_source *source, roi_event *event);
