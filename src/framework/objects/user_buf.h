/* Our own mapping of a buffer that belongs to another process. */
#pragma once

#include <roi/status.h>

/* All zeros is no mapping. Its pages vanish if the owner truncates the file. */
struct user_buf {
	void *address; /* of the byte at the offset that was asked for */
	void *pages;
	size_t pages_length;
};

enum user_buf_access { USER_BUF_READ, USER_BUF_WRITE, USER_BUF_WRITE_IF_ALLOWED };

roi_status user_buf_map(struct user_buf *buffer, const roi_device *device, int fd, uint64_t offset,
			uint64_t length, enum user_buf_access access);
void user_buf_unmap(struct user_buf *buffer);
