/* The limit over SCTP: usrsctp alone on a UDP socket, with roi's MTU, buffers and fast CRC32C. It sends
 * unordered messages of one chunk each.
 *
 *   bare_sctp SIZE ROUNDS            the server
 *   bare_sctp SIZE ROUNDS ADDRESS    the client, which prints how often a second it moves SIZE bytes */
#include "bare.h"

#include <arpa/inet.h>
#include <errno.h>
#include <isa-l/crc.h>
#include <poll.h>
#include <usrsctp.h>

enum { MTU = 32768 - 40, CHUNK = MTU - 64, BUFFER = 4 << 20, TICK_MS = 5 };

enum { SEND_BUFFER = 384 << 10 }; /* as roi has within a host */

static int udp;

static uint32_t checksum(struct sctp_common_header *packet, size_t length)
{
	packet->crc32c = 0;
	return ~crc32_iscsi((unsigned char *)packet, (int)length, ~0U);
}

static int output(void *address, void *packet, size_t length, uint8_t tos, uint8_t dont_fragment)
{
	(void)address, (void)tos, (void)dont_fragment;
	((struct sctp_common_header *)packet)->crc32c = checksum(packet, length);
	send(udp, packet, length, 0);
	return 0;
}

/* Waits for one packet or one tick. */
static void turn(void)
{
	static union {
		struct sctp_common_header header;
		char bytes[1 << 16];
	} packet;
	static double ticked;
	static bool knows_peer;
	struct sockaddr_in from;
	ssize_t length = recvfrom(udp, &packet, sizeof(packet), MSG_DONTWAIT, (struct sockaddr *)&from,
				  &(socklen_t){sizeof(from)});
	uint32_t crc = packet.header.crc32c;

	if (length > 0 && !knows_peer)
		knows_peer = !connect(udp, (struct sockaddr *)&from, sizeof(from));
	if (length <= 0)
		poll(&(struct pollfd){udp, POLLIN, 0}, 1, TICK_MS);
	else if (crc == checksum(&packet.header, (size_t)length))
		usrsctp_conninput(&udp, &packet, (size_t)length, 0);
	if (now() - ticked >= TICK_MS * 1e-3) {
		ticked = now();
		usrsctp_handle_timers(TICK_MS);
	}
}

#define SET(socket, level, name, type, ...) \
	usrsctp_setsockopt(socket, level, name, &(type){__VA_ARGS__}, sizeof(type))

static int open_udp(const char *address)
{
	struct sockaddr_in at = {.sin_family = AF_INET, .sin_port = htons(PORT)};
	int size = BUFFER;

	udp = socket(AF_INET, SOCK_DGRAM, 0);
	setsockopt(udp, SOL_SOCKET, SO_SNDBUF, &size, sizeof(size));
	setsockopt(udp, SOL_SOCKET, SO_RCVBUF, &size, sizeof(size));
	getsockopt(udp, SOL_SOCKET, SO_RCVBUF, &size, &(socklen_t){sizeof(size)});
	inet_pton(AF_INET, address ? address : "127.0.0.1", &at.sin_addr);
	if (address ? connect(udp, (struct sockaddr *)&at, sizeof(at))
		    : bind(udp, (struct sockaddr *)&at, sizeof(at)))
		err(1, "port %d", PORT);
	return size / 2;
}

static struct socket *associate(const char *address)
{
	struct sockaddr_conn at = {
		.sconn_family = AF_CONN, .sconn_port = htons(PORT), .sconn_addr = &udp};
	int window = open_udp(address);

	usrsctp_init_nothreads(0, output, NULL);
	usrsctp_enable_crc32c_offload();
	usrsctp_sysctl_set_sctp_delayed_sack_time_default(10);
	usrsctp_register_address(&udp);

	struct socket *first = usrsctp_socket(AF_CONN, SOCK_STREAM, IPPROTO_SCTP, NULL, NULL, 0, NULL);
	struct socket *joined = address ? first : NULL;

	SET(first, SOL_SOCKET, SO_SNDBUF, int, SEND_BUFFER);
	SET(first, SOL_SOCKET, SO_RCVBUF, int, window);
	SET(first, IPPROTO_SCTP, SCTP_NODELAY, int, 1);
	SET(first, IPPROTO_SCTP, SCTP_RTOINFO, struct sctp_rtoinfo, .srto_initial = 500,
	    .srto_max = 500, .srto_min = 100);
	SET(first, IPPROTO_SCTP, SCTP_PEER_ADDR_PARAMS, struct sctp_paddrparams,
	    .spp_flags = SPP_PMTUD_DISABLE, .spp_pathmtu = MTU);
	usrsctp_set_non_blocking(first, 1);
	if (usrsctp_bind(first, (struct sockaddr *)&at, sizeof(at)))
		err(1, "usrsctp_bind");
	if (address)
		usrsctp_connect(first, (struct sockaddr *)&at, sizeof(at));
	else
		usrsctp_listen(first, 1);
	while (address ? !(usrsctp_get_events(first) & SCTP_EVENT_WRITE)
		       : !(joined = usrsctp_accept(first, NULL, NULL)))
		turn();
	usrsctp_set_non_blocking(joined, 1);
	return joined;
}

static void move(struct socket *socket, bool sending, char *bytes, size_t size)
{
	for (size_t at = 0; at < size;) {
		struct sctp_sndinfo info = {.snd_flags = SCTP_UNORDERED};
		size_t length = size - at < CHUNK ? size - at : CHUNK;
		ssize_t moved = sending ? usrsctp_sendv(socket, bytes + at, length, NULL, 0, &info,
							sizeof(info), SCTP_SENDV_SNDINFO, 0)
					: usrsctp_recvv(socket, bytes + at, length, NULL, NULL, NULL,
							&(socklen_t){0}, &(unsigned){0}, &(int){0});

		if (moved > 0)
			at += (size_t)moved;
		else if (moved < 0 && errno == EAGAIN)
			turn();
		else
			err(1, "the association has ended");
	}
}

int main(int count, char **arguments)
{
	struct run run = start_run(count - 1, arguments + 1, "bare_sctp");
	struct socket *socket = associate(run.address);
	double start = now();

	for (size_t round = 0; round < run.rounds; round++)
		move(socket, run.address, run.buffer, run.size);
	move(socket, !run.address, run.buffer, 1);
	report_rate(&run, start);
	free(run.buffer);
	return EXIT_SUCCESS;
}
