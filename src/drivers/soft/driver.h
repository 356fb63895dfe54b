/* The software device, which the framework starts by itself. */
#pragma once

#include <roi/driver.h>

struct roi_loop;

/* `vector_loop` is what this driver needs beyond roi/driver.h: the event loop of a completion vector,
 * started if need be, or NULL with a message. */
roi_status soft_driver_start(struct roi_loop *(*vector_loop)(uint32_t handler_id));
