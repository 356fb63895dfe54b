/* The stream on a connected socket. */
#include "stream/tcp.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/settings.h"
#include "stream/congestion.h"
#include "stream/multipath.h"
#include "wire/crc32c.h"

#include <errno.h>
#include <limits.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

enum { DEFAULT_SEGMENT_SIZE = 1460, SHORTEST_RTO_MAX_MS = 1000, MAX_KEEPALIVE_SECONDS = 32767 };

/* The kernel's bounds: it tries a segment 15 times, at most two minutes apart. */
enum { MAX_KEEPALIVES = 127, LONGEST_RTO_MAX_MS = 120000, LONGEST_RETRYING_MS = 900000 };

enum { MULTIPATH_FIRST_BUFFER = 1 << 20, MOST_UNSENT = 512 << 10, LOCAL_WINDOW = 1 << 20 };

/* How far the kernel's times may be from ours. */
#define JIFFIES (20 * MILLISECOND)
/* For a review's lateness, and one keepalive that is lost. */
#define KEEPALIVE_SLACK (2 * SECOND)

/* What reviews have seen of the peer's host. */
struct hearing {
	uint64_t reviewed_at, heard_at;
	uint32_t segments;
	uint64_t keepalive_at, keepalive_period; /* of the peer's, or 0 */
};

struct tcp_stream {
	struct stream stream;
	bool open, shut, multipath;
	uint32_t logged_paths;	   /* a digest of them */
	uint64_t unanswered_since; /* or 0 */
	uint32_t kernel_limit_ms;  /* the silence that the kernel has been told to bear */
	struct hearing hearing;
};

static struct tcp_stream *tcp_of(struct stream *stream)
{
	return CONTAINER_OF(stream, struct tcp_stream, stream);
}

static int fail_with(struct stream *stream, int error)
{
	if (!stream->error)
		stream->error = error;
	return STREAM_FAILED;
}

static uint32_t silence_limit_ms(const struct stream *stream)
{
	return stream->silence_limit_ms ? stream->silence_limit_ms : settings()->peer_timeout_ms;
}

/* Probes an idle connection from the middle of the peer timeout on. Where the kernel allows, it also
 * keeps retransmissions and probes of a closed window from backing off to two minutes. */
static void keep_alive(struct stream *stream)
{
	uint32_t usual_ms = settings()->peer_timeout_ms,
		 limit_ms = MAX(silence_limit_ms(stream), usual_ms);

	if (limit_ms == tcp_of(stream)->kernel_limit_ms)
		return;
	tcp_of(stream)->kernel_limit_ms = limit_ms;

	bool is_beyond_kernel = limit_ms > MAX(usual_ms, (uint32_t)LONGEST_RETRYING_MS);
	int fd = stream->fd, usual = (int)MIN(usual_ms / 1000, MAX_KEEPALIVE_SECONDS);
	int limit = limit_ms == usual_ms || is_beyond_kernel ? usual : (int)(limit_ms / 1000 + 1);
	int idle = MAX(usual / 2, 1), interval = MAX(usual / 10, limit / MAX_KEEPALIVES + 1);
	int longest_rto_ms = MAX(usual * 1000 / 4, limit * 1000 / 8);

	tcp_set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, idle);
	tcp_set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, interval);
	tcp_set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, MAX((limit - idle + interval - 1) / interval, 1));
	tcp_set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
	tcp_set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, is_beyond_kernel ? INT_MAX : 0);
	tcp_set_option(fd, IPPROTO_TCP, TCP_RTO_MAX_MS,
		       MIN(MAX(longest_rto_ms, SHORTEST_RTO_MAX_MS), LONGEST_RTO_MAX_MS));
}

uint32_t tcp_unsent(const struct stream *stream)
{
	struct tcp_info info = {0};

	/* valgrind does not know SIOCOUTQNSD. */
	getsockopt(stream->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
	return info.tcpi_notsent_bytes;
}

/* Between hosts the window must be free to cover the path. */
void tcp_keep_queues_short(const struct stream *stream)
{
	tcp_set_option(stream->fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, MOST_UNSENT);
	if (stream->within_host)
		tcp_set_option(stream->fd, IPPROTO_TCP, TCP_WINDOW_CLAMP, LOCAL_WINDOW);
}

/* False while the socket is not connected. */
static bool learn_addresses(struct stream *stream)
{
	union address address = {0};
	socklen_t length = sizeof address;

	if (getpeername(stream->fd, &address.any, &length) != 0)
		return false;

	bool is_ip = address_from_sockaddr(&stream->peer, &address.any);

	length = sizeof address;
	if (getsockname(stream->fd, &address.any, &length) == 0)
		address_from_sockaddr(&stream->local, &address.any);
	stream->within_host = !is_ip || address_is_loopback(&stream->peer) ||
			      address_same_host(&stream->local, &stream->peer);
	return true;
}

/* With its first small buffer, MPTCP may not announce that a full window has been read, and the sender
 * then waits 200 ms for its timer. A low-water mark enlarges the buffer and, unlike SO_RCVBUF, leaves
 * the kernel free to tune it. */
static void enlarge_receive_buffer(int fd)
{
	tcp_set_option(fd, SOL_SOCKET, SO_RCVLOWAT, MULTIPATH_FIRST_BUFFER);
	tcp_set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 1);
}

static void check_multipath(struct stream *stream)
{
	tcp_of(stream)->multipath = multipath_is_on(stream->fd);
	if (tcp_of(stream)->multipath)
		enlarge_receive_buffer(stream->fd);
	else if (!stream->within_host)
		multipath_explain_absence(&stream->peer);
}

static void log_paths(struct stream *stream)
{
	struct tcp_stream *tcp = tcp_of(stream);
	char paths[PATHS_TEXT_SIZE];

	if (!tcp->multipath || !log_enabled(LOG_LEVEL_INFO))
		return;

	unsigned count = multipath_describe(stream->fd, paths, sizeof paths);
	uint32_t digest = crc32c_add(CRC32C_START, paths, strlen(paths));

	if (count && digest != tcp->logged_paths)
		log_info("the connection with %s uses %u %s: %s", address_text(&stream->peer).text,
			 count, count == 1 ? "path" : "paths", paths);
	tcp->logged_paths = digest;
}

static bool read_info(struct stream *stream, struct tcp_info *info)
{
	socklen_t length = sizeof *info;

	return (tcp_of(stream)->multipath && multipath_merge_info(stream->fd, info)) ||
	       getsockopt(stream->fd, IPPROTO_TCP, TCP_INFO, info, &length) == 0;
}

static int tcp_open(struct stream *stream)
{
	int error = stream->error;
	socklen_t length = sizeof error;

	if (tcp_of(stream)->open)
		return 0;
	if (error || !learn_addresses(stream)) {
		if (!error)
			getsockopt(stream->fd, SOL_SOCKET, SO_ERROR, &error, &length);
		return error ? fail_with(stream, error) : STREAM_AGAIN;
	}
	tcp_set_option(stream->fd, IPPROTO_TCP, TCP_NODELAY, 1);
	congestion_settle(stream->fd, stream->within_host);
	if (!stream->within_host)
		keep_alive(stream);
	if (settings()->multipath)
		check_multipath(stream);
	stream->read_events = EPOLLIN;
	tcp_of(stream)->open = true;
	return 0;
}

static ssize_t tcp_read(struct stream *stream, const struct iovec *iov, int count)
{
	ssize_t got;

	if (count == 1) {
		got = recv(stream->fd, iov->iov_base, iov->iov_len, 0);
	} else {
		struct msghdr message = {.msg_iov = (struct iovec *)iov, .msg_iovlen = (size_t)count};

		got = recvmsg(stream->fd, &message, 0);
	}
	if (got > 0)
		return got;
	if (got < 0 && errno != EAGAIN && errno != EINTR)
		return fail_with(stream, errno);
	/* The kernel reports an error once, perhaps to a write. EPIPE follows an orderly close. */
	if (stream->error && (got < 0 || stream->error != EPIPE))
		return STREAM_FAILED;
	return got < 0 ? STREAM_AGAIN : 0;
}

static ssize_t tcp_write(struct stream *stream, const struct iovec *iov, int count, unsigned flags)
{
	int how = flags & STREAM_END_SEGMENT ? MSG_NOSIGNAL | MSG_EOR : MSG_NOSIGNAL;
	ssize_t sent;

	if (UNLIKELY(stream->error))
		return STREAM_FAILED;
	if (count == 1) {
		sent = send(stream->fd, iov->iov_base, iov->iov_len, how);
	} else {
		struct msghdr message = {.msg_iov = (struct iovec *)iov, .msg_iovlen = (size_t)count};

		sent = sendmsg(stream->fd, &message, how);
	}
	if (LIKELY(sent >= 0))
		return sent;
	return errno == EAGAIN || errno == EINTR ? STREAM_AGAIN : fail_with(stream, errno);
}

static bool tcp_delivered(struct stream *stream)
{
	int queued = 0;

	/* The kernel counts our FIN as a byte. */
	return ioctl(stream->fd, SIOCOUTQ, &queued) != 0 || queued <= (tcp_of(stream)->shut ? 1 : 0);
}

/* A host whose program has stopped reading still answers probes and retransmissions, however seldom
 * they are sent. TCP_USER_TIMEOUT would give up on it. One unanswered probe means nothing: Linux
 * answers at most one in 500 ms. */
static bool awaits_answer(const struct tcp_info *info)
{
	return info->tcpi_probes > 1 ||
	       (info->tcpi_unacked && info->tcpi_last_data_sent < info->tcpi_last_ack_recv);
}

static uint64_t time_unanswered(struct tcp_stream *tcp, const struct tcp_info *info, uint64_t now)
{
	if (!awaits_answer(info))
		tcp->unanswered_since = 0;
	else if (!tcp->unanswered_since)
		tcp->unanswered_since = now;
	else
		return MIN(now - tcp->unanswered_since, info->tcpi_last_ack_recv * MILLISECOND);
	return 0;
}

/* While we have input unread, the peer may be probing our window instead, ever more seldom. */
static bool peer_may_idle(const struct stream *stream)
{
	int unread = 0;

	return ioctl(stream->fd, SIOCINQ, &unread) == 0 && !unread;
}

/* A keepalive shows as a segment that acknowledges nothing. One that is missed only makes their period
 * seem longer, and one that is repeated is too early to count. */
static void hear(struct tcp_stream *tcp, const struct tcp_info *info, uint64_t now)
{
	struct hearing *hearing = &tcp->hearing;
	uint64_t gap = MIN(now - hearing->keepalive_at, info->tcpi_last_data_sent * MILLISECOND);
	bool has_spoken = (int32_t)(info->tcpi_segs_in - hearing->segments) > 0;
	bool has_answered =
		info->tcpi_last_ack_recv * MILLISECOND <= now - hearing->reviewed_at + JIFFIES;

	hearing->segments = info->tcpi_segs_in;
	hearing->reviewed_at = now;
	if (has_spoken || !hearing->heard_at)
		hearing->heard_at = now;
	if (!has_spoken || has_answered || gap < settings()->peer_timeout_ms * MILLISECOND / 4 ||
	    !peer_may_idle(&tcp->stream))
		return;
	hearing->keepalive_at = now;
	hearing->keepalive_period = earlier_deadline(hearing->keepalive_period, gap);
}

/* Where the kernel would take a minute or more. MPTCP outlives its last path by that long. Under it,
 * and before Linux 6.15, probes of a closed window back off, so the peer's keepalives stand in. */
static bool has_fallen_silent(struct tcp_stream *tcp, const struct tcp_info *info, uint64_t now)
{
	uint64_t silence = now - tcp->hearing.heard_at, period = tcp->hearing.keepalive_period;

	if (silence < silence_limit_ms(&tcp->stream) * MILLISECOND)
		return false;
	return (tcp->multipath && !info->tcpi_state) ||
	       (period && silence >= period + period / 2 + KEEPALIVE_SLACK && info->tcpi_backoff &&
		!info->tcpi_unacked && peer_may_idle(&tcp->stream));
}

static bool tcp_check_health(struct stream *stream, uint64_t now)
{
	struct tcp_stream *tcp = tcp_of(stream);
	struct tcp_info info = {0};

	log_paths(stream);
	if (stream->within_host || stream->error)
		return false;
	keep_alive(stream);
	/* Keepalives end an idle connection, but of MPTCP's only the paths. */
	if ((!tcp->multipath && tcp_delivered(stream)) || !read_info(stream, &info)) {
		stream->silence = tcp->unanswered_since = 0;
		return false;
	}
	hear(tcp, &info, now);
	stream->silence = time_unanswered(tcp, &info, now);
	if (stream->silence < silence_limit_ms(stream) * MILLISECOND &&
	    !has_fallen_silent(tcp, &info, now))
		return true;
	stream->reason = "its host has stopped answering";
	fail_with(stream, ETIMEDOUT);
	/* Makes the descriptor readable, so that the holder finds out. */
	shutdown(stream->fd, SHUT_RD);
	return false;
}

static uint32_t tcp_segment_size(struct stream *stream)
{
	int size = 0;
	socklen_t length = sizeof size;

	getsockopt(stream->fd, IPPROTO_TCP, TCP_MAXSEG, &size, &length);
	return size > 0 ? (uint32_t)size : DEFAULT_SEGMENT_SIZE;
}

static int tcp_shut(struct stream *stream)
{
	if (!tcp_of(stream)->shut && shutdown(stream->fd, SHUT_WR) != 0)
		return fail_with(stream, errno);
	tcp_of(stream)->shut = true;
	return 0;
}

static void tcp_close(struct stream *stream, bool discard)
{
	struct linger reset = {.l_onoff = 1};

	log_paths(stream);
	if (discard || stream->error == ETIMEDOUT)
		setsockopt(stream->fd, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
	stream_close_fd(stream);
	free(tcp_of(stream));
}

static const struct stream_ops tcp_ops = {
	.open = tcp_open,
	.read = tcp_read,
	.write = tcp_write,
	.check_health = tcp_check_health,
	.segment_size = tcp_segment_size,
	.delivered = tcp_delivered,
	.shut = tcp_shut,
	.close = tcp_close,
};

struct stream *tcp_stream_create(int fd, int error)
{
	struct tcp_stream *tcp = calloc(1, sizeof *tcp);

	if (!tcp) {
		fd_close(fd);
		return NULL;
	}
	tcp->stream = (struct stream){.ops = &tcp_ops,
				      .fd = fd,
				      .read_events = EPOLLOUT,
				      .write_events = EPOLLOUT,
				      .error = error};
	/* An accepted socket is open already, and its holder may want to know the peer at once. */
	tcp_open(&tcp->stream);
	return &tcp->stream;
}
