/* Completion vectors, and the groups that they form. The default group has the first handler ids. */
#pragma once

#include <roi/driver.h>

/* Reads the groups from the settings. No thread starts until vector_loop() asks for it. */
roi_status vectors_plan(void);
void vectors_forget(void);

/* The event loop of a vector, started if need be. NULL leaves a message. */
struct roi_loop *vector_loop(uint32_t handler_id);

uint32_t vector_count(void);
roi_status vector_check(uint32_t handler_id);

/* Gives the next vector of a handle's group, or of the default group for NULL. */
roi_status vector_take_turn(const roi_device *device, const roi_cq_sched *sched, uint32_t *handler_id);
