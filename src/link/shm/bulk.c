#include "link/shm/bulk.h"

#include "base/clock.h"

#include <string.h>

#if defined(__x86_64__)
#include <emmintrin.h>

/* A window is several laps of the ring. The slower way gets one in each round, to see if it still is.
 */
enum { WINDOW = 2 << 20, WINDOWS_PER_ROUND = 32, LINE = 64 };

static void copy_around_cache(uint8_t *to, const uint8_t *from, uint32_t length)
{
	for (uint32_t line = 0; line < length; line += LINE)
		for (uint32_t at = line; at < line + LINE; at += sizeof(__m128i))
			_mm_stream_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
	/* Such stores are not ordered before the record's stamp. */
	_mm_sfence();
}

static void end_window(struct shm_bulk *bulk)
{
	uint64_t now = clock_now();

	if (bulk->started_at)
		bulk->took[bulk->bypasses] = now - bulk->started_at;
	bulk->started_at = now;
	bulk->bytes = 0;
	bulk->bypasses =
		(bulk->took[true] < bulk->took[false]) != (++bulk->windows % WINDOWS_PER_ROUND == 0);
}

void shm_bulk_copy(struct shm_bulk *bulk, uint8_t *to, const uint8_t *from, uint32_t length)
{
	if (bulk->bypasses)
		copy_around_cache(to, from, length);
	else
		memcpy(to, from, length);
	bulk->bytes += length;
	if (bulk->bytes >= WINDOW)
		end_window(bulk);
}
#else
void shm_bulk_copy(struct shm_bulk *bulk, uint8_t *to, const uint8_t *from, uint32_t length)
{
	(void)bulk;
	memcpy(to, from, length);
}
#endif
