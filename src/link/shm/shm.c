/* Invitations. The initiator listens on a random name in the abstract Unix namespace, which belongs to
 * its network namespace and leaves no file. Anyone there can see the name, so the responder proves
 * itself with a secret from the invitation, which it sends along with the memory. */
#include "link/shm/shm.h"

#include "base/fd.h"
#include "base/netns.h"
#include "base/random.h"
#include "link/shm/layout.h"
#include "link/shm/room.h"
#include "link/shm/shm_link.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/vfs.h>
#include <unistd.h>

enum { BACKLOG = 16, SECRET_SIZE = 16, DEFAULT_OVERFLOW_UID = 65534 };

struct option {
	uint8_t version;
	uint8_t word_size;
	uint8_t name[14];
	uint8_t secret[SECRET_SIZE];
};

static_assert(sizeof(struct option) == SHM_OPTION_SIZE, "the option has no padding");

struct shm_invitation {
	int listener;
	void *room; /* NULL once a link has it */
	uint8_t secret[SECRET_SIZE];
};

/* The secret, with room for one descriptor. */
struct parcel {
	struct msghdr message;
	struct iovec data;
	uint8_t secret[SECRET_SIZE];
	alignas(struct cmsghdr) uint8_t control[CMSG_SPACE(sizeof(int))];
};

static void parcel_init(struct parcel *parcel)
{
	*parcel = (struct parcel){
		.message = {.msg_iov = &parcel->data,
			    .msg_iovlen = 1,
			    .msg_control = parcel->control,
			    .msg_controllen = CMSG_LEN(sizeof(int))},
		.data = {parcel->secret, SECRET_SIZE},
	};
}

/* A peer chooses only the digits, so it cannot send this process to another program's socket. */
static socklen_t address_of(const struct option *option, struct sockaddr_un *address)
{
	static const char prefix[] = "\0roi-shm-", digits[] = "0123456789abcdef";
	char *next = mempcpy(address->sun_path, prefix, sizeof(prefix) - 1);

	address->sun_family = AF_UNIX;
	for (size_t i = 0; i < sizeof(option->name); i++) {
		*next++ = digits[option->name[i] >> 4];
		*next++ = digits[option->name[i] & 0xf];
	}
	return (socklen_t)(next - (char *)address);
}

/* Reads the first numbers of a short file. Returns how many it found. */
static size_t read_numbers(const char *path, unsigned long *numbers, size_t count)
{
	char text[64] = "", *next = text, *end;
	int fd = FD_OWN(open(path, O_RDONLY | O_CLOEXEC));
	ssize_t length = fd < 0 ? -1 : FD_USE(fd, read(number, text, sizeof(text) - 1));
	size_t found = 0;

	fd_close(fd);
	for (; length > 0 && found < count; found++, next = end) {
		numbers[found] = strtoul(next, &end, 10);
		if (end == next)
			break;
	}
	return found;
}

static uid_t overflow_uid(void)
{
	static _Atomic uid_t known = (uid_t)-1;
	unsigned long value;

	if (known == (uid_t)-1)
		known = read_numbers("/proc/sys/kernel/overflowuid", &value, 1) ? (uid_t)value
										: DEFAULT_OVERFLOW_UID;
	return known;
}

/* Every user that a user namespace does not map appears there under one id. */
static roi_status check_own_user(void)
{
	unsigned long map[3];

	if (geteuid() != overflow_uid() ||
	    (read_numbers("/proc/self/uid_map", map, 3) == 3 && map[2] == UINT32_MAX))
		return ROI_OK;
	return fail(ROI_DENIED, "in this user namespace, other users cannot be told from user %u",
		    geteuid());
}

/* Another user could pass a descriptor whose close blocks, and start-up must take one from the peer. */
static roi_status check_peer(int socket, pid_t *pid)
{
	struct ucred peer;
	socklen_t length = sizeof(peer);

	if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length))
		return fail_errno(errno, "cannot learn the peer's user");
	if (peer.uid != geteuid())
		return fail(ROI_DENIED, "the peer belongs to user %u, and this process to user %u",
			    peer.uid, geteuid());
	*pid = peer.pid;
	return ROI_OK;
}

static roi_status listen_at(roi_zone zone, const struct option *option, int *listener)
{
	struct sockaddr_un address;
	socklen_t length = address_of(option, &address);

	*listener = netns_socket(zone, AF_UNIX, SOCK_STREAM, 0);
	if (*listener >= 0 && !bind(*listener, (struct sockaddr *)&address, length) &&
	    !listen(*listener, BACKLOG))
		return ROI_OK;
	fd_close(*listener);
	return fail_errno(errno, "cannot listen on a Unix socket");
}

roi_status shm_invite(roi_zone zone, uint8_t option[SHM_OPTION_SIZE],
		      struct shm_invitation **invitation)
{
	struct shm_invitation *made;
	struct option fields;
	roi_status status = check_own_user();

	if (status)
		return status;
	made = malloc(sizeof(*made));
	if (!made)
		return fail(ROI_NO_RESOURCES, "no memory for an invitation");
	*made = (struct shm_invitation){0};
	random_fill(&fields, sizeof(fields));
	fields.version = SHM_LAYOUT_VERSION;
	fields.word_size = sizeof(void *);
	status = shm_room_reserve(&made->room);
	if (status || (status = listen_at(zone, &fields, &made->listener))) {
		shm_room_free(made->room);
		free(made);
		return status;
	}
	memcpy(made->secret, fields.secret, SECRET_SIZE);
	memcpy(option, &fields, sizeof(fields));
	*invitation = made;
	return ROI_OK;
}

void shm_abandon(struct shm_invitation *invitation)
{
	if (!invitation)
		return;
	fd_close(invitation->listener);
	shm_room_free(invitation->room);
	free(invitation);
}

static roi_status connect_to(roi_zone zone, const struct option *option, int *socket)
{
	struct sockaddr_un address;
	socklen_t length = address_of(option, &address);

	*socket = netns_socket(zone, AF_UNIX, SOCK_STREAM, 0);
	if (*socket < 0)
		return fail_errno(errno, "cannot make a Unix socket");
	if (!connect(*socket, (struct sockaddr *)&address, length))
		return ROI_OK;
	if (errno == ECONNREFUSED)
		return fail(ROI_UNREACHABLE, "the caller has left, or is in another network namespace");
	return fail_errno(errno, "cannot reach the peer's Unix socket");
}

static roi_status make_memory(int *memory)
{
	struct rlimit file_size;

	/* Passing this limit would raise SIGXFSZ. */
	if (!getrlimit(RLIMIT_FSIZE, &file_size) && file_size.rlim_cur < SHM_MAPPING_SIZE)
		return fail(ROI_NO_RESOURCES, "shared memory needs a file size limit of %zu bytes",
			    SHM_MAPPING_SIZE);
	*memory = FD_OWN(memfd_create("roi-shm", MFD_CLOEXEC | MFD_ALLOW_SEALING));
	if (*memory < 0 || ftruncate(*memory, SHM_MAPPING_SIZE) ||
	    fcntl(*memory, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
		return fail_errno(errno, "cannot make shared memory");
	return ROI_OK;
}

static roi_status send_memory(int socket, const uint8_t *secret, int memory)
{
	struct parcel parcel;
	struct cmsghdr *header;

	parcel_init(&parcel);
	memcpy(parcel.secret, secret, SECRET_SIZE);
	header = CMSG_FIRSTHDR(&parcel.message);
	header->cmsg_level = SOL_SOCKET;
	header->cmsg_type = SCM_RIGHTS;
	header->cmsg_len = CMSG_LEN(sizeof(memory));
	memcpy(CMSG_DATA(header), &memory, sizeof(memory));
	if (sendmsg(socket, &parcel.message, MSG_DONTWAIT | MSG_NOSIGNAL) != SECRET_SIZE)
		return fail_errno(errno, "cannot pass shared memory to the peer");
	return ROI_OK;
}

/* It takes over `socket`. */
static roi_status offer_memory(int socket, const uint8_t *secret, struct link **link)
{
	struct shm_peer peer = {.socket = socket};
	void *room = NULL;
	int memory = -1;
	roi_status status = check_peer(socket, &peer.pid);

	if (!status)
		status = shm_room_reserve(&room);
	if (!status)
		status = make_memory(&memory);
	if (!status)
		status = shm_room_fill(room, memory);
	if (!status)
		status = FD_USE(memory, send_memory(socket, secret, number));
	if (!status)
		status = shm_link_open(room, &peer, false, link);
	if (status) {
		shm_room_free(room);
		fd_close(socket);
	}
	fd_close(memory);
	return status;
}

roi_status shm_take_up(roi_zone zone, const uint8_t *option, size_t length, struct link **link)
{
	struct option fields;
	int socket = -1;
	roi_status status;

	if (length != sizeof(fields) ||
	    option[offsetof(struct option, version)] != SHM_LAYOUT_VERSION ||
	    option[offsetof(struct option, word_size)] != sizeof(void *))
		return fail(ROI_BAD_VERSION, "the peer lays shared memory out in another way");
	memcpy(&fields, option, sizeof(fields));
	status = check_own_user();
	if (!status)
		status = connect_to(zone, &fields, &socket);
	if (!status)
		return offer_memory(socket, fields.secret, link);
	fd_close(socket);
	return status;
}

static int receive_descriptor(int socket, struct parcel *parcel)
{
	const struct cmsghdr *header;
	int fd = -1;

	if (recvmsg(socket, &parcel->message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) < 0)
		return -1;
	header = CMSG_FIRSTHDR(&parcel->message);
	if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS &&
	    header->cmsg_len == CMSG_LEN(sizeof(fd)))
		memcpy(&fd, CMSG_DATA(header), sizeof(fd));
	else
		errno = parcel->message.msg_flags & MSG_CTRUNC ? EMFILE : EPROTO;
	return fd;
}

static bool same_secret(const uint8_t *a, const uint8_t *b)
{
	unsigned difference = 0;

	for (size_t i = 0; i < SECRET_SIZE; i++)
		difference |= (unsigned)(a[i] ^ b[i]);
	return !difference;
}

/* Touching memory that has shrunk, or huge pages that have run out, would raise SIGBUS. */
static roi_status check_memory(int memory)
{
	int seals = fcntl(memory, F_GET_SEALS);
	struct statfs system;
	struct stat file;

	if (seals < 0 || !(seals & F_SEAL_SHRINK) || FD_USE(memory, fstatfs(number, &system)) ||
	    system.f_type != TMPFS_MAGIC || FD_USE(memory, fstat(number, &file)) ||
	    file.st_size != SHM_MAPPING_SIZE)
		return fail(ROI_PROTOCOL_ERROR,
			    "the peer's shared memory is not sealed at the right size");
	return ROI_OK;
}

/* It only peeks, since closing a stranger's descriptor could block. */
static bool knows_secret(const struct shm_invitation *invitation, int socket)
{
	uint8_t secret[SECRET_SIZE];

	return recv(socket, secret, sizeof(secret), MSG_DONTWAIT | MSG_PEEK) == SECRET_SIZE &&
	       same_secret(secret, invitation->secret);
}

/* ROI_DENIED for a stranger. */
static roi_status admit(struct shm_invitation *invitation, int socket, struct link **link)
{
	struct shm_peer peer = {.socket = socket};
	roi_status status =
		knows_secret(invitation, socket) ? check_peer(socket, &peer.pid) : ROI_DENIED;
	struct parcel parcel;
	int memory;

	if (status)
		return status;
	parcel_init(&parcel);
	memory = FD_OWN(receive_descriptor(socket, &parcel));
	status = memory < 0 ? fail_errno(errno, "cannot receive the peer's shared memory")
			    : check_memory(memory);
	if (!status)
		status = shm_room_fill(invitation->room, memory);
	if (!status)
		status = shm_link_open(invitation->room, &peer, true, link);
	if (!status)
		invitation->room = NULL;
	fd_close(memory);
	return status;
}

/* The responder connected before it answered, so it is in the queue, which holds BACKLOG + 1. */
static roi_status find_responder(struct shm_invitation *invitation, struct link **link)
{
	for (int i = 0; i <= BACKLOG; i++) {
		int socket =
			FD_OWN(accept4(invitation->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK));
		roi_status status;

		if (socket < 0 && errno == EAGAIN)
			break;
		if (socket < 0)
			return fail_errno(errno, "cannot accept the peer's Unix socket");
		status = admit(invitation, socket, link);
		if (status)
			fd_close(socket);
		if (status != ROI_DENIED)
			return status;
	}
	return fail(ROI_DENIED, "no process of this user brought the invitation's secret");
}

roi_status shm_complete(struct shm_invitation *invitation, struct link **link)
{
	roi_status status = find_responder(invitation, link);

	shm_abandon(invitation);
	return status;
}
