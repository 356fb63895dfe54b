/* Address space for the memory that two ends share. Each end has it in hand before it agrees to leave
 * its stream, so that a lack of it only keeps the connection there. */
#pragma once

#include <roi/status.h>

/* SHM_MAPPING_SIZE bytes, which a child of fork() does not get. */
roi_status shm_room_reserve(void **room);

/* Maps `memory` there. */
roi_status shm_room_fill(void *room, int memory);

/* Filled or not. NULL is ignored. */
void shm_room_free(void *room);
