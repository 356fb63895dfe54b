#include "link/shm/room.h"

#include "base/error.h"
#include "base/fd.h"
#include "link/shm/layout.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/resource.h>

/* Of a limit on address space. The rest is the program's, which has no TCP to fall back on. */
enum { SHARE = 4 };

static atomic_size_t rooms;

static void *map(void *place, int protection, int flags, int memory)
{
	/* As for a descriptor: no fork() may come before the mapping is kept from children. */
	fd_own_begin();

	void *mapping = mmap(place, SHM_MAPPING_SIZE, protection, flags,
			     memory < 0 ? -1 : fd_number(memory), 0);

	if (mapping != MAP_FAILED)
		madvise(mapping, SHM_MAPPING_SIZE, MADV_DONTFORK);
	fd_own_end(-1);
	return mapping == MAP_FAILED ? NULL : mapping;
}

roi_status shm_room_reserve(void **room)
{
	struct rlimit space;

	if (!getrlimit(RLIMIT_AS, &space) && rooms >= space.rlim_cur / SHARE / SHM_MAPPING_SIZE)
		return fail(ROI_NO_RESOURCES, "shared memory has had its share of ulimit -v");
	*room = map(NULL, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
	if (!*room)
		return fail_errno(errno, "no room to map shared memory");
	rooms++;
	return ROI_OK;
}

roi_status shm_room_fill(void *room, int memory)
{
	/* After mlockall(), the room and what replaces it would both count against the limit. */
	munlock(room, SHM_MAPPING_SIZE);
	return map(room, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory)
		       ? ROI_OK
		       : fail_errno(errno, "cannot map shared memory");
}

void shm_room_free(void *room)
{
	if (!room)
		return;
	munmap(room, SHM_MAPPING_SIZE);
	rooms--;
}
