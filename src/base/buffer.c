#include "base/buffer.h"

#include "base/aligned.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

enum { KEPT_PER_THREAD = 8 };

struct shelf {
	uint8_t *buffers[KEPT_PER_THREAD];
	unsigned count;
	bool cleared_at_exit;
};

static _Thread_local struct shelf shelf __attribute__((tls_model("initial-exec")));
static pthread_key_t exit_key;

static void clear_shelf(void *unused)
{
	(void)unused;
	while (shelf.count)
		free(shelf.buffers[--shelf.count]);
	shelf.cleared_at_exit = false;
}

static void create_exit_key(void)
{
	pthread_key_create(&exit_key, clear_shelf);
}

uint8_t *buffer_borrow(void)
{
	return shelf.count ? shelf.buffers[--shelf.count] : allocate_aligned(64, BUFFER_SIZE);
}

void buffer_return(uint8_t *buffer)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (!buffer || shelf.count == KEPT_PER_THREAD) {
		free(buffer);
		return;
	}
	if (!shelf.cleared_at_exit) {
		pthread_once(&once, create_exit_key);
		pthread_setspecific(exit_key, &shelf);
		shelf.cleared_at_exit = true;
	}
	shelf.buffers[shelf.count++] = buffer;
}
