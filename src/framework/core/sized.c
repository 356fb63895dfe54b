#include "framework/core/sized.h"

#include "base/error.h"

#include <string.h>

/* Anything longer is a `size` that was never set. */
enum { LONGEST_STRUCTURE = 16384 };

roi_status sized_check(const size_t *size, const char *name)
{
	if (!size)
		return fail(ROI_INVALID, "`%s` is NULL", name);
	if (*size < sizeof(*size) || *size > LONGEST_STRUCTURE)
		return fail(ROI_INVALID, "`%s->size` is %zu: set it to the structure's size", name,
			    *size);
	return ROI_OK;
}

roi_status sized_read(void *ours, size_t our_size, const void *theirs, size_t size_offset,
		      const char *name)
{
	const unsigned char *bytes = theirs;
	const size_t *size = theirs ? (const void *)(bytes + size_offset) : NULL;
	roi_status status = sized_check(size, name);

	memset(ours, 0, our_size);
	if (status || !size)
		return status;
	for (size_t i = our_size; i < *size; i++)
		if (bytes[i])
			return fail(ROI_NOT_SUPPORTED,
				    "`%s` sets a member that libroi %s does not know", name,
				    ROI_VERSION);
	memcpy(ours, theirs, MIN(*size, our_size));
	memcpy((char *)ours + size_offset, &our_size, sizeof(our_size));
	return ROI_OK;
}

roi_status sized_write(void *theirs, const void *ours, size_t our_size, const char *name)
{
	size_t *size = theirs;
	roi_status status = sized_check(size, name);

	if (status || !size)
		return status;

	size_t room = *size;
	memset(theirs, 0, room);
	memcpy(theirs, ours, MIN(room, our_size));
	*size = room;
	return ROI_OK;
}
