#include "verbs/hooks/netlink.h"

#include "base/random.h"
#include "base/thread.h"
#include "verbs/hooks/hook.h"
#include "verbs/hooks/nldev.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

struct delivery {
	int fd;
	struct sockaddr_nl to;
	struct replies replies;
	size_t sent;
};

static atomic_bool socket_opened;

HOOK(int, socket, int domain, int type, int protocol)
{
	if (UNLIKELY(domain == AF_NETLINK && protocol == NETLINK_RDMA)) {
		socket_opened = true;
		protocol = NETLINK_USERSOCK;
	}
	return NEXT(socket)(domain, type, protocol);
}

static bool has_option(int fd, int name, int wanted)
{
	int value = -1;

	return !getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){sizeof(value)}) &&
	       value == wanted;
}

/* False if the rest must wait for room. */
static bool deliver(struct delivery *delivery, int flags)
{
	for (; delivery->sent < delivery->replies.count; delivery->sent++) {
		const struct nlmsghdr *message = &delivery->replies.datagrams[delivery->sent].header;

		if (syscall(SYS_sendto, delivery->fd, message, message->nlmsg_len, flags, &delivery->to,
			    sizeof(delivery->to)) < 0)
			return errno != EAGAIN;
	}
	return true;
}

static void end_delivery(struct delivery *delivery)
{
	if (delivery->fd >= 0)
		close(delivery->fd);
	free(delivery->replies.datagrams);
	free(delivery);
}

static void *deliver_rest(void *delivery)
{
	deliver(delivery, 0);
	end_delivery(delivery);
	return NULL;
}

/* Any user may send to a socket of this family, unless it is connected to another. */
static bool pair_up(int fd, struct delivery *delivery)
{
	struct sockaddr_nl from = {.nl_family = AF_NETLINK}, earlier = {0};

	random_fill(&from.nl_pid, sizeof(from.nl_pid));
	from.nl_pid |= 1U << 30;
	delivery->fd = NEXT(socket)(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_USERSOCK);
	if (delivery->fd < 0 || bind(delivery->fd, (void *)&from, sizeof(from)) ||
	    getsockname(fd, (void *)&delivery->to, &(socklen_t){sizeof(from)}) ||
	    getpeername(fd, (void *)&earlier, &(socklen_t){sizeof(from)}) ||
	    connect(fd, (void *)&from, sizeof(from)))
		return false;
	delivery->to.nl_groups = 0;
	/* What came before the first request is not from us. */
	while (!earlier.nl_pid && recv(fd, NULL, 0, MSG_DONTWAIT) >= 0)
		;
	return true;
}

static int answer(int fd, const union datagram *requests, size_t length)
{
	struct delivery *delivery = calloc(1, sizeof(*delivery));
	long left = (long)length;

	if (!delivery)
		return ENOMEM;

	int error = pair_up(fd, delivery) ? 0 : errno;

	for (const struct nlmsghdr *request = &requests->header; !error && NLMSG_OK(request, left);
	     request = NLMSG_NEXT(request, left))
		if (!nldev_answer(request, delivery->to.nl_pid, &delivery->replies))
			error = ENOMEM;
	if (error || deliver(delivery, MSG_DONTWAIT) ||
	    (error = thread_start("roi-netlink", deliver_rest, delivery)))
		end_delivery(delivery);
	return error;
}

static COLD ssize_t take_refused(int fd, const struct iovec *parts, size_t count)
{
	union datagram requests = {0};
	size_t length = 0;

	if (!has_option(fd, SO_DOMAIN, AF_NETLINK) || !has_option(fd, SO_PROTOCOL, NETLINK_USERSOCK))
		return result_of(ECONNREFUSED);
	for (size_t i = 0; i < count; length += parts[i++].iov_len) {
		if (parts[i].iov_len > sizeof(requests) - length)
			return result_of(EMSGSIZE);
		memcpy(requests.bytes + length, parts[i].iov_base, parts[i].iov_len);
	}
	return result_of(answer(fd, &requests, length)) ? -1 : (ssize_t)length;
}

static bool may_be_request(ssize_t result)
{
	return UNLIKELY(result < 0) && errno == ECONNREFUSED && socket_opened;
}

ssize_t netlink_after_sending(ssize_t result, int fd, const void *bytes, size_t length)
{
	return may_be_request(result) ? take_refused(fd, &(struct iovec){(void *)bytes, length}, 1)
				      : result;
}

HOOK(ssize_t, send, int fd, const void *bytes, size_t length, int flags)
{
	return netlink_after_sending(NEXT(send)(fd, bytes, length, flags), fd, bytes, length);
}

HOOK(ssize_t, sendto, int fd, const void *bytes, size_t length, int flags, const struct sockaddr *to,
     socklen_t to_length)
{
	return netlink_after_sending(NEXT(sendto)(fd, bytes, length, flags, to, to_length), fd, bytes,
				     length);
}

HOOK(ssize_t, sendmsg, int fd, const struct msghdr *message, int flags)
{
	ssize_t result = NEXT(sendmsg)(fd, message, flags);

	return may_be_request(result) ? take_refused(fd, message->msg_iov, message->msg_iovlen)
				      : result;
}

/* Signal handlers make these calls, and dlsym() is not safe there. */
__attribute__((constructor)) static void find_definitions(void)
{
	(void)NEXT(socket);
	(void)NEXT(send);
	(void)NEXT(sendto);
	(void)NEXT(sendmsg);
}
