/* A block server that moves data from a remote disk straight into its application's buffer.
 *
 *   block_server FILE                  exports FILE as the disk, on port 7473, to one reader
 *   block_server HOST OFFSET LENGTH    prints that part of the disk at HOST
 *
 * The second form is two processes. The application knows nothing of RDMA: it hands a descriptor of
 * its buffer to the block server, which has the disk's bytes placed there and never touches them. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <err.h>
#include <fcntl.h>
#include <roi/roi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(call) ((call) == ROI_OK ? (void)0 : errx(1, "%s", roi_last_error()))

enum { PORT = 7473 };

struct extent {
	uint64_t offset, length;
};

union rights {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(sizeof(int))];
};

static roi_client *client;
static roi_device *device;
static roi_pd *pd;
static roi_cq *cq;
static roi_qp *qp;

static void open_device(void)
{
	CHECK(roi_attach(&ROI_CLIENT(.name = "block server"), &client));
	CHECK(roi_device_open(client, NULL, &device));
	CHECK(roi_pd_create(device, &pd));
	CHECK(roi_cq_create(device, &ROI_STRUCT(roi_cq_attr, .entries = 1), &cq));
	CHECK(roi_qp_create(pd,
			    &ROI_STRUCT(roi_qp_attr, .send_cq = cq, .receive_cq = cq,
					.send_requests = 1, .send_sge = 1),
			    &qp));
}

static void export_disk(const char *path)
{
	int fd = open(path, O_RDONLY);
	off_t length = fd < 0 ? -1 : lseek(fd, 0, SEEK_END);
	roi_event event = {.size = sizeof(event)};
	roi_connection *listener, *request;
	roi_mr *disk;

	if (length < 0)
		err(1, "%s", path);
	open_device();
	CHECK(roi_mr_register(pd,
			      &ROI_STRUCT(roi_mr_attr, .flags = ROI_MR_USER_BUF, .fd = fd,
					  .length = (uint64_t)length, .access = ROI_ACCESS_REMOTE_READ),
			      &disk));

	uint32_t key = roi_mr_remote_key(disk);
	CHECK(roi_listen(device, NULL, PORT, NULL, &listener));
	CHECK(roi_next_request(listener, ROI_FOREVER, &request));
	CHECK(roi_connection_accept(request,
				    &ROI_STRUCT(roi_connect_params, .qp = qp, .private_data = &key,
						.private_data_length = sizeof(key))));
	do
		CHECK(roi_event_get(client, ROI_FOREVER, &event));
	while (event.code != ROI_DISCONNECTED_EVENT && event.code != ROI_CONNECT_FAILED_EVENT);
}

static void run_application(int channel, struct extent wanted)
{
	int fd = memfd_create("buffer", 0);
	union rights rights = {.header = {.cmsg_len = CMSG_LEN(sizeof(fd)),
					  .cmsg_level = SOL_SOCKET,
					  .cmsg_type = SCM_RIGHTS}};
	struct msghdr request = {.msg_iov = &(struct iovec){&wanted, sizeof(wanted)},
				 .msg_iovlen = 1,
				 .msg_control = &rights,
				 .msg_controllen = sizeof(rights)};
	roi_wc_status status;

	if (fd < 0 || ftruncate(fd, (off_t)wanted.length) < 0)
		err(1, "cannot make the buffer");

	char *buffer = mmap(NULL, wanted.length, PROT_READ, MAP_SHARED, fd, 0);
	memcpy(CMSG_DATA(&rights.header), &fd, sizeof(fd));
	if (buffer == MAP_FAILED || sendmsg(channel, &request, 0) < 0)
		err(1, "cannot hand over the buffer");
	if (recv(channel, &status, sizeof(status), 0) != sizeof(status))
		errx(1, "the block server has gone");
	if (status != ROI_WC_OK)
		errx(1, "cannot read the disk: %s", roi_wc_status_text(status));
	fwrite(buffer, 1, wanted.length, stdout);
}

/* The application may exit or truncate its buffer at any time. That can only fail this Read. */
static roi_wc_status read_into(int fd, struct extent extent, uint32_t disk_key)
{
	roi_iov_attr buffer =
		ROI_STRUCT(roi_iov_attr, .flags = ROI_IOV_USER_BUF, .fd = fd, .length = extent.length);
	roi_sge sink;
	roi_send request = {.opcode = ROI_OP_READ,
			    .flags = ROI_SEND_SIGNALED,
			    .sge = &sink,
			    .remote_key = disk_key,
			    .remote_address = extent.offset};
	roi_mapping *mapping;
	roi_completion done;

	if (roi_iov_map(device, &buffer, &sink, 1, &request.sge_count, &mapping))
		return ROI_WC_LOCAL_PROTECTION_ERR;
	CHECK(roi_post_send(qp, &request, 1, NULL));
	CHECK(roi_cq_wait(cq, ROI_FOREVER, &done));
	CHECK(roi_iov_unmap(mapping));
	return done.status;
}

static bool next_request(int channel, struct extent *extent, int *fd)
{
	union rights rights = {0};
	struct msghdr request = {.msg_iov = &(struct iovec){extent, sizeof(*extent)},
				 .msg_iovlen = 1,
				 .msg_control = &rights,
				 .msg_controllen = sizeof(rights)};

	if (recvmsg(channel, &request, 0) != sizeof(*extent) || rights.header.cmsg_type != SCM_RIGHTS)
		return false;
	memcpy(fd, CMSG_DATA(&rights.header), sizeof(*fd));
	return true;
}

static void serve_blocks(int channel, const char *host)
{
	roi_connection_info disk = {.size = sizeof(disk)};
	static roi_connection *connection;
	struct extent extent;
	uint32_t disk_key;
	int fd;

	open_device();
	CHECK(roi_connect(device, host, PORT, NULL, &ROI_STRUCT(roi_connect_params, .qp = qp),
			  &connection));
	CHECK(roi_connection_query(connection, &disk));
	memcpy(&disk_key, disk.private_data, sizeof(disk_key));
	while (next_request(channel, &extent, &fd)) {
		roi_wc_status status = read_into(fd, extent, disk_key);

		close(fd);
		send(channel, &status, sizeof(status), MSG_NOSIGNAL);
	}
	CHECK(roi_connection_disconnect(connection));
}

int main(int argc, char **argv)
{
	int channel[2], status = 0;
	pid_t application;

	if (argc == 2) {
		export_disk(argv[1]);
		return 0;
	}
	if (argc != 4)
		errx(2, "usage: block_server FILE | HOST OFFSET LENGTH");
	if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, channel) < 0 || (application = fork()) < 0)
		err(1, "cannot start the application");
	close(channel[application ? 1 : 0]);
	if (!application) {
		run_application(channel[1], (struct extent){strtoull(argv[2], NULL, 0),
							    strtoull(argv[3], NULL, 0)});
		return 0;
	}
	serve_blocks(channel[0], argv[1]);
	return waitpid(application, &status, 0) < 0 || status != 0;
}
