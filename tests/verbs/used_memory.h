/* A region, and each way in which a request can use it. */
#ifndef TESTS_VERBS_USED_MEMORY_H
#define TESTS_VERBS_USED_MEMORY_H

#include "fixture/fixture.h"

#include <sys/mman.h>

#define READ_WRITE (PROT_READ | PROT_WRITE)
#define PRIVATE (MAP_PRIVATE | MAP_ANONYMOUS)
#define SIZE (512 * KIB)
#define PAGE ((size_t)getpagesize())

enum { OLD = 0x11 };
enum use { PEER_WRITE, PEER_READ, PEER_ATOMIC, PEER_SEND, OWN_SEND, OWN_READ, USES };

uint8_t *map(void *where, size_t length, int flags, int fd);

/* Uses memory of `b`, and gives the status at whichever end asked. */
enum ibv_wc_status try(enum use use, struct ibv_mr *mr, const void *at, uint32_t length);

/* Connects, and uses the region until every short cut to it is open. */
struct ibv_mr *warm(uint8_t *memory, size_t length);

#endif
