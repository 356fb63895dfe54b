/* The buffer calls and the general registration of rdma-core's newer releases. */
#include "verbs/objects/calls.h"

#include <stdlib.h>
#include <sys/mman.h>

struct buffer {
	struct ibv_pd *pd;
	void *address;
	size_t length;
};

/* The layout of struct ibv_mr_init_attr. */
struct registration {
	size_t length;
	int access;
	uint64_t given;
	uint64_t iova;
	void *address;
	int fd;
	uint64_t fd_offset;
	void *dma_handle;
	struct buffer *buffer;
};

enum { GIVEN_IOVA = 1 << 0, GIVEN_ADDRESS = 1 << 1, GIVEN_BUFFER = 1 << 5 };

void *buffer_create(struct ibv_pd *pd, size_t length, struct buffer **result) SYMBOL(ibv_alloc_buf);
void buffer_destroy(struct buffer *buffer) SYMBOL(ibv_free_buf);
int buffer_export(struct buffer *buffer) SYMBOL(ibv_export_buf_dmabuf_fd);
struct ibv_mr *buffer_register(struct ibv_pd *pd, struct buffer *buffer, void *address, size_t length,
			       int access) SYMBOL(ibv_reg_buf_mr);
struct ibv_mr *register_general(struct ibv_pd *pd, const struct registration *attr)
	SYMBOL(ibv_reg_mr_ex);

void *buffer_create(struct ibv_pd *pd, size_t length, struct buffer **result)
{
	struct buffer *buffer = face_allocate("ibv_alloc_buf", sizeof(*buffer));

	if (!buffer)
		return NULL;

	void *address = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (address == MAP_FAILED) {
		face_refuse("ibv_alloc_buf", errno, "cannot map %zu bytes: %s", length,
			    strerror(errno));
		return face_discard(buffer);
	}
	*buffer = (struct buffer){pd, address, length};
	*result = buffer;
	return address;
}

void buffer_destroy(struct buffer *buffer)
{
	munmap(buffer->address, buffer->length);
	free(buffer);
}

int buffer_export(struct buffer *buffer)
{
	(void)buffer;
	face_refuse("ibv_export_buf_dmabuf_fd", ENODATA, "the buffer is ordinary memory");
	return -1;
}

static int check_registration(const char *verb, const struct ibv_pd *pd,
			      const struct registration *attr)
{
	if (check_mask(verb, "comp_mask", attr->given, GIVEN_IOVA | GIVEN_ADDRESS | GIVEN_BUFFER))
		return errno;
	if (!(attr->given & GIVEN_ADDRESS))
		return face_refuse(verb, EINVAL, "no address is given");
	if (!(attr->given & GIVEN_BUFFER))
		return 0;

	const struct buffer *buffer = attr->buffer;
	uintptr_t offset = (uintptr_t)attr->address - (uintptr_t)buffer->address;
	if (buffer->pd != pd)
		return face_refuse(verb, EINVAL, "the buffer is from another protection domain");
	if (offset > buffer->length || attr->length > buffer->length - offset)
		return face_refuse(verb, EINVAL, "the range is not within the buffer");
	return 0;
}

struct ibv_mr *register_general(struct ibv_pd *pd, const struct registration *attr)
{
	if (check_registration("ibv_reg_mr_ex", pd, attr))
		return NULL;
	return mr_register(pd, attr->address, attr->length,
			   attr->given & GIVEN_IOVA ? attr->iova : (uintptr_t)attr->address,
			   (unsigned)attr->access);
}

struct ibv_mr *buffer_register(struct ibv_pd *pd, struct buffer *buffer, void *address, size_t length,
			       int access)
{
	return register_general(pd, &(struct registration){.length = length,
							   .access = access,
							   .given = GIVEN_ADDRESS | GIVEN_BUFFER,
							   .address = address,
							   .buffer = buffer});
}
