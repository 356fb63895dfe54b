/* Hooks on librdmacm's events. They only pass the call on until the checker names an observer. */
#include "check/hooks/cm_events.h"

#include <dlfcn.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>

#define EXPORT __attribute__((visibility("default")))

EXPORT const struct cm_observer *_Atomic roi_cm_observer;

/* A librdmacm that a plug-in has brought in is not in the global scope. */
static void *find_stock(const char *name)
{
	void *library = dlopen("librdmacm.so.1", RTLD_LAZY | RTLD_NOLOAD);

	return dlsym(library ? library : RTLD_NEXT, name);
}

#define STOCK(function)                                \
	({                                             \
		static void *_Atomic found;            \
                                                       \
		if (!found)                            \
			found = find_stock(#function); \
		(__typeof__(&(function)))found;        \
	})

EXPORT int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	int result = STOCK(rdma_get_cm_event)(channel, event);

	if (!result && roi_cm_observer) {
		const struct rdma_cm_event *taken = *event;
		bool is_request = taken->event == RDMA_CM_EVENT_CONNECT_REQUEST;

		roi_cm_observer->taken(taken, is_request ? taken->listen_id : taken->id,
				       STOCK(rdma_event_str)(taken->event));
	}
	return result;
}

EXPORT int rdma_ack_cm_event(struct rdma_cm_event *event)
{
	if (roi_cm_observer)
		roi_cm_observer->acknowledged(event);
	return STOCK(rdma_ack_cm_event)(event);
}

EXPORT int rdma_destroy_id(struct rdma_cm_id *id)
{
	if (roi_cm_observer)
		roi_cm_observer->destroying(id, id->event);
	return STOCK(rdma_destroy_id)(id);
}
