/* The software device, which the framework starts by itself. */
#pragma once

#include "base/monitor.h"

#include <roi/driver.h>

struct roi_loop;

/* The arguments are what this driver needs beyond roi/driver.h. `vector_loop` gives the event loop of a
 * completion vector, started if need be, or NULL with a message. */
roi_status soft_driver_start(struct roi_loop *(*vector_loop)(uint32_t handler_id),
			     resource_counter *count_resources);

/* Visits the GIDs of all its devices, open or not, if `which` is this driver. */
void soft_driver_each_gid(const roi_driver *which, void (*visit)(void *context, const roi_gid *gid),
			  void *context);
