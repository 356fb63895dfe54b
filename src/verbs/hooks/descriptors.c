/* The calls that librdmacm makes on an event channel's descriptor. */
#include "verbs/cm/cm.h"
#include "verbs/core/waited.h"
#include "verbs/hooks/hook.h"
#include "verbs/hooks/netlink.h"
#include "verbs/hooks/tree.h"

HOOK(ssize_t, write, int fd, const void *bytes, size_t length)
{
	ssize_t result;

	if (UNLIKELY(cm_knows(fd)) && cm_write(fd, bytes, length, &result))
		return result;
	return netlink_after_sending(NEXT(write)(fd, bytes, length), fd, bytes, length);
}

HOOK(int, close, int fd)
{
	if (UNLIKELY(cm_knows(fd)))
		cm_release(fd);
	if (UNLIKELY(is_waited(fd)))
		waited_mark(fd, false);
	return NEXT(close)(fd);
}

static int amend(int result, int fd, struct stat *status)
{
	struct place place;

	if (result != 0)
		return result;
	if (UNLIKELY(cm_knows(fd)))
		cm_describe(fd, status);
	if (tree_find_descriptor(fd, status, &place))
		tree_status(&place, status);
	return 0;
}

DECLARE_HOOK(int, __fxstat, int version, int fd, struct stat *status);

HOOK(int, fstat, int fd, struct stat *status)
{
	return amend(NEXT_STAT(fstat, __fxstat, fd, status), fd, status);
}
HOOK_ALIAS(fstat64, fstat);

int hook___fxstat(int version, int fd, struct stat *status)
{
	(void)version;
	return hook_fstat(fd, status);
}
HOOK_ALIAS(__fxstat64, __fxstat);

/* Signal handlers make these calls, and dlsym() is not safe there. */
__attribute__((constructor)) static void find_definitions(void)
{
	(void)NEXT(write);
	(void)NEXT(close);
	FIND_NEXT_STAT(fstat, __fxstat);
}
