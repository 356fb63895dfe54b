#include "framework/objects/user_buf.h"

#include "framework/core/device.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static roi_status check_range(int fd, uint64_t offset, uint64_t length)
{
	struct stat file;

	if (!length || length > INT64_MAX || offset > INT64_MAX - length)
		return fail(ROI_INVALID, "a USER_BUF cannot be %" PRIu64 " bytes at offset %" PRIu64,
			    length, offset);
	if (fstat(fd, &file) < 0)
		return fail(ROI_INVALID, "the USER_BUF's descriptor %d is not open", fd);
	if (S_ISREG(file.st_mode) && offset + length > (uint64_t)file.st_size)
		return fail(ROI_BAD_ADDRESS, "the USER_BUF ends at byte %" PRIu64 " of a file of %jd",
			    offset + length, (intmax_t)file.st_size);
	return ROI_OK;
}

roi_status user_buf_map(struct user_buf *buffer, const roi_device *device, int fd, uint64_t offset,
			uint64_t length, enum user_buf_access access)
{
	TRY(device_require(device, ROI_HCA_USER_BUF, "USER_BUF"));
	TRY(check_range(fd, offset, length));

	size_t lead = offset % (size_t)sysconf(_SC_PAGESIZE);
	off_t start = (off_t)(offset - lead);
	char *pages = MAP_FAILED;

	if (access != USER_BUF_READ)
		pages = mmap(NULL, lead + length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, start);
	if (pages == MAP_FAILED && access != USER_BUF_WRITE)
		pages = mmap(NULL, lead + length, PROT_READ, MAP_SHARED, fd, start);
	if (pages == MAP_FAILED && (errno == EACCES || errno == EPERM || errno == ENODEV))
		return fail(ROI_BAD_ADDRESS, "descriptor %d cannot be mapped for %s", fd,
			    access == USER_BUF_WRITE ? "writing" : "reading");
	if (pages == MAP_FAILED)
		return fail_errno(errno, "cannot map %" PRIu64 " bytes of descriptor %d", length, fd);
	/* A child of fork() has no business in a third process's memory. */
	madvise(pages, lead + length, MADV_DONTFORK);
	*buffer = (struct user_buf){pages + lead, pages, lead + length};
	return ROI_OK;
}

void user_buf_unmap(struct user_buf *buffer)
{
	if (buffer->pages)
		munmap(buffer->pages, buffer->pages_length);
	*buffer = (struct user_buf){0};
}
