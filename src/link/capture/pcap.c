#include "link/capture/pcap.h"

#include "base/error.h"
#include "base/fd.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/random.h"
#include "base/settings.h"
#include "wire/bytes.h"
#include "wire/ipv4.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { IPV6_HEADER = 40, TCP_HEADER = 20, WINDOW_SCALE_OPTION = 4, LINKTYPE_RAW = 101, HOPS = 64 };

#define NANOSECOND_MAGIC 0xa1b23c4dU

static struct lock lock;
static int file = -1;
static bool is_on, is_pipe;

bool pcap_is_on(void)
{
	return is_on;
}

/* It holds the payloads and the keys, so it is the user's alone. */
static int create(const char *path, int flags)
{
	return FD_OWN(open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK | flags, 0600));
}

/* The file is the first process's: the one that finds it empty and unlocked. */
static bool claim(int fd)
{
	struct stat status;

	return flock(fd, LOCK_EX | LOCK_NB) == 0 && FD_USE(fd, fstat(number, &status)) == 0 &&
	       !status.st_size;
}

/* A file that was there already has kept its mode. False, with errno, if others could still read it. */
static bool make_private(int fd)
{
	struct stat status;

	if (FD_USE(fd, fstat(number, &status)) != 0)
		return false;
	is_pipe = S_ISFIFO(status.st_mode);
	return !S_ISREG(status.st_mode) || fchmod(fd, 0600) == 0 || status.st_uid == geteuid();
}

/* False with errno. A signal can cut a write to a pipe short. */
static bool write_parts(struct iovec *parts, int count)
{
	while (count) {
		ssize_t written = writev(file, parts, count);
		size_t done = (size_t)MAX(written, 0);

		if (written < 0 && errno != EINTR)
			return false;
		for (; count && done >= parts->iov_len; count--)
			done -= parts++->iov_len;
		if (count)
			*parts = (struct iovec){(uint8_t *)parts->iov_base + done,
						parts->iov_len - done};
	}
	return true;
}

/* This runs on the program's threads, which a reader's leaving must not kill. */
static bool write_whole(struct iovec *parts, int count)
{
	sigset_t broken_pipe, before;

	if (!is_pipe)
		return write_parts(parts, count);
	sigemptyset(&broken_pipe);
	sigaddset(&broken_pipe, SIGPIPE);
	pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);

	bool written = write_parts(parts, count);

	/* libc's call could be cancelled. */
	if (!written && errno == EPIPE)
		syscall(SYS_rt_sigtimedwait, &broken_pipe, NULL, &(struct timespec){0}, _NSIG / 8);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return written;
}

static void name_with_pid(char *name, size_t size, const char *path)
{
	const char *base = strrchr(path, '/') ? strrchr(path, '/') + 1 : path,
		   *dot = strrchr(base, '.');
	const char *extension = dot && dot != base ? dot : strchr(base, '\0');

	snprintf(name, size, "%.*s.%d%s", (int)(extension - path), path, getpid(), extension);
}

roi_status pcap_start(void)
{
	const struct {
		uint32_t magic;
		uint16_t major, minor;
		uint32_t unused[2], snap_length, link_type;
	} header = {NANOSECOND_MAGIC, 2, 4, {0}, UINT16_MAX + IPV6_HEADER, LINKTYPE_RAW};
	const char *path = settings()->pcap;
	char other[PATH_MAX];

	lock = (struct lock){0};
	is_on = false;
	if (!*path)
		return ROI_OK;
	file = create(path, 0);
	if (file >= 0 && !claim(file)) {
		fd_close(file);
		name_with_pid(other, sizeof other, path);
		path = other;
		file = create(path, O_TRUNC | O_NOFOLLOW);
	}
	/* Only opening must not wait: a pipe to Wireshark is written in full. */
	if (file < 0 || fcntl(file, F_SETFL, O_APPEND) || !make_private(file) ||
	    !write_whole(&(struct iovec){(void *)&header, sizeof header}, 1)) {
		fd_close(file);
		return fail(ROI_BAD_SETTING, "cannot write the capture %s: %s", path, strerror(errno));
	}
	log_info("capturing to %s", path);
	is_on = true;
	return ROI_OK;
}

static size_t put_ip_header(uint8_t *header, const union address *from, const union address *to,
			    size_t length)
{
	roi_gid source = address_gid(from), destination = address_gid(to);

	if (from->any.sa_family == AF_INET && to->any.sa_family == AF_INET) {
		ipv4_header_encode(header,
				   &(struct ipv4_header){.length = (uint16_t)length,
							 .hop_limit = HOPS,
							 .protocol = IPPROTO_TCP},
				   source.raw, destination.raw);
		return IPV4_HEADER;
	}
	put_be32(header, 6U << 28);
	put_be16(header + 4, (uint16_t)length);
	header[6] = IPPROTO_TCP;
	header[7] = HOPS;
	memcpy(header + 8, &source, sizeof source);
	memcpy(header + 24, &destination, sizeof destination);
	return IPV6_HEADER;
}

static void write_packet(const uint8_t *headers, size_t header_length, const uint8_t *bytes,
			 size_t length)
{
	struct timespec now;
	uint32_t record[4] = {0, 0, (uint32_t)(header_length + length),
			      (uint32_t)(header_length + length)};
	struct iovec parts[] = {
		{record, sizeof record}, {(void *)headers, header_length}, {(void *)bytes, length}};
	int saved = errno;

	lock_take(&lock);
	clock_gettime(CLOCK_REALTIME, &now);
	record[0] = (uint32_t)now.tv_sec;
	record[1] = (uint32_t)now.tv_nsec;
	if (file >= 0 && !write_whole(parts, COUNT_OF(parts))) {
		log_error("the capture stops here: %s", strerror(errno));
		fd_close(file);
		file = -1;
	}
	lock_release(&lock);
	errno = saved;
}

/* TCP's checksum is left 0, as in any capture taken ahead of an adapter that fills it in. */
static void emit(struct conversation *conversation, unsigned from, uint8_t flags, const uint8_t *bytes,
		 size_t length)
{
	static const uint8_t largest_window[WINDOW_SCALE_OPTION] = {TCPOPT_NOP, TCPOPT_WINDOW,
								    TCPOLEN_WINDOW, 14};
	uint8_t headers[IPV6_HEADER + TCP_HEADER + WINDOW_SCALE_OPTION] = {0};
	const union address *source = &conversation->ends[from],
			    *destination = &conversation->ends[!from];
	size_t tcp_length = TCP_HEADER + (flags & TH_SYN ? WINDOW_SCALE_OPTION : 0);
	uint8_t *tcp = headers + put_ip_header(headers, source, destination, tcp_length + length);

	put_be16(tcp, address_port(source));
	put_be16(tcp + 2, address_port(destination));
	put_be32(tcp + 4, conversation->sequence[from]);
	put_be32(tcp + 8, flags & TH_ACK ? conversation->sequence[!from] : 0);
	tcp[12] = (uint8_t)(tcp_length / 4 << 4);
	tcp[13] = flags;
	put_be16(tcp + 14, UINT16_MAX);
	memcpy(tcp + TCP_HEADER, largest_window, sizeof largest_window);
	write_packet(headers, (size_t)(tcp - headers) + tcp_length, bytes, length);
	conversation->sequence[from] += (uint32_t)length + ((flags & (TH_SYN | TH_FIN)) != 0);
}

void pcap_connect(struct conversation *conversation)
{
	random_fill(conversation->sequence, sizeof conversation->sequence);
	emit(conversation, 0, TH_SYN, NULL, 0);
	emit(conversation, 1, TH_SYN | TH_ACK, NULL, 0);
	emit(conversation, 0, TH_ACK, NULL, 0);
}

void pcap_send(struct conversation *conversation, unsigned from, const uint8_t *bytes, size_t length)
{
	emit(conversation, from, TH_PUSH | TH_ACK, bytes, length);
}

void pcap_close(struct conversation *conversation, unsigned from)
{
	emit(conversation, from, TH_FIN | TH_ACK, NULL, 0);
}
