/* XRC domains. Opening the same file again on a device of this process gives the same domain. */
#include "base/fd.h"
#include "base/mutex.h"
#include "verbs/objects/calls.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

struct xrc_file {
	struct list link; /* only if it has a file */
	const roi_device *owner;
	dev_t device;
	ino_t inode;
	int pin; /* keeps the inode's number from being reused */
	unsigned opens;
	roi_xrcd *handle;
};

static const char open_verb[] = "ibv_open_xrcd";

static struct xrc_file *find_file(const roi_device *owner, const struct stat *status)
{
	LIST_EACH(node, &registry.xrc_files) {
		struct xrc_file *file = CONTAINER_OF(node, struct xrc_file, link);

		if (file->owner == owner && file->device == status->st_dev &&
		    file->inode == status->st_ino)
			return file;
	}
	return NULL;
}

/* Closing a duplicate would drop the program's locks on the file; closing this does not. */
static int pin_file(int fd)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	return FD_OWN(open(path, O_PATH | O_CLOEXEC));
}

static struct xrc_file *create_file(roi_device *device, int fd, const struct stat *status)
{
	struct xrc_file *file = face_allocate(open_verb, sizeof(*file));

	if (!file || face_result(open_verb, roi_xrcd_create(device, &file->handle)))
		return face_discard(file);
	file->pin = -1;
	if (fd != -1) {
		file->owner = device;
		file->device = status->st_dev;
		file->inode = status->st_ino;
		file->pin = pin_file(fd);
		list_append(&registry.xrc_files, &file->link);
	}
	return file;
}

static struct xrc_file *open_file_locked(roi_device *device, int fd, int flags)
{
	struct stat status = {0};

	ASSERT_LOCKED(&face_lock);
	if (fd != -1 && fstat(fd, &status)) {
		face_refuse(open_verb, EBADF, "%d is not an open descriptor", fd);
		return NULL;
	}

	struct xrc_file *file = fd == -1 ? NULL : find_file(device, &status);
	if (file && flags & O_EXCL) {
		face_refuse(open_verb, EINVAL, "O_EXCL is given, and the file has a domain already");
		return NULL;
	}
	if (!file && !(flags & O_CREAT)) {
		face_refuse(open_verb, fd == -1 ? EINVAL : EAGAIN,
			    "O_CREAT is not given, and this process has no such domain");
		return NULL;
	}
	if (!file)
		file = create_file(device, fd, &status);
	if (file)
		file->opens++;
	return file;
}

struct ibv_xrcd *xrcd_open(struct ibv_context *context, struct ibv_xrcd_init_attr *attr)
{
	const uint32_t needed = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
	roi_device *device = context_device(context);

	if (!device || check_mask(open_verb, "comp_mask", attr->comp_mask, needed))
		return NULL;
	if (attr->comp_mask != needed) {
		face_refuse(open_verb, EINVAL, "comp_mask must name both fd and oflags");
		return NULL;
	}

	struct xrcd *xrcd = face_allocate(open_verb, sizeof(*xrcd));
	if (!xrcd)
		return NULL;
	pthread_mutex_lock(&face_lock);
	xrcd->file = open_file_locked(device, attr->fd, attr->oflags);
	pthread_mutex_unlock(&face_lock);
	if (!xrcd->file)
		return face_discard(xrcd);
	xrcd->ibv.context = context;
	xrcd->handle = xrcd->file->handle;
	object_add(&xrcd->object, context, KIND_XRCD);
	return &xrcd->ibv;
}

/* Whatever uses the domain holds an opening of it, so the last finds it idle. */
static void close_file(struct xrc_file *file)
{
	pthread_mutex_lock(&face_lock);
	bool last = --file->opens == 0;
	if (last)
		list_remove(&file->link);
	pthread_mutex_unlock(&face_lock);
	if (last) {
		roi_xrcd_destroy(file->handle);
		fd_close(file->pin);
		free(file);
	}
}

int xrcd_close(struct ibv_xrcd *ibv)
{
	struct xrcd *xrcd = FACE(xrcd, ibv);

	if (object_retire("ibv_close_xrcd", &xrcd->object))
		return errno;
	object_remove("ibv_close_xrcd", &xrcd->object, ROI_OK);
	if (!object_is_inherited(&xrcd->object))
		close_file(xrcd->file);
	xrcd->handle = NULL;
	object_free(&xrcd->object, xrcd);
	return 0;
}
