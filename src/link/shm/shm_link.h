/* The link over a mapping that two ends share. */
#ifndef ROI_LINK_SHM_LINK_H
#define ROI_LINK_SHM_LINK_H

#include "link/link.h"

/* Maps `memory`, a file of SHM_MAPPING_SIZE bytes that cannot shrink, which the caller then closes.
 * On success the link owns `socket`, which leads to process `peer`. */
roi_status shm_link_open(int memory, int socket, pid_t peer, bool initiator, struct link **link);

#endif
