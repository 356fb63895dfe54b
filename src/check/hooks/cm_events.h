/* How the checker hears of rdma_cm events. librdmacm counts their acknowledgements by itself. */
#pragma once

struct cm_observer {
	/* `id` is the one that cannot be destroyed until the event is acknowledged. */
	void (*taken)(const void *event, const void *id, const char *name);
	void (*acknowledged)(const void *event);
	/* librdmacm will acknowledge `own_event` itself. */
	void (*destroying)(const void *id, const void *own_event);
};

#define CM_OBSERVER_SYMBOL "roi_cm_observer"
