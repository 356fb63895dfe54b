#include "stream/multipath.h"

#include "base/log.h"
#include "base/netns.h"
#include "base/settings.h"
#include "base/stack.h"

#include <errno.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>

/* Linux 5.16's interface. <linux/mptcp.h> has it, but not every version can be included beside libc's
 * headers. */
enum { LEVEL_MPTCP = 284, GET_SUBFLOW_INFOS = 2, GET_SUBFLOW_ADDRESSES = 3, MAX_SUBFLOWS = 9 };

/* Values of tcpi_state, from <netinet/tcp.h>, whose struct tcp_info is too short. */
enum { STATE_SYN_SENT = 2, STATE_CLOSE = 7 };

struct subflow_list {
	_Alignas(8) uint32_t header_size;
	uint32_t count, kernel_entry_size, entry_size;
};

struct subflow_addresses {
	struct sockaddr_storage local, peer;
};

static atomic_bool host_lacks_it;

/* Every connection would say the same. */
static enum log_level warn_once(atomic_bool *warned)
{
	return atomic_exchange(warned, true) ? LOG_LEVEL_DEBUG : LOG_LEVEL_WARN;
}

int multipath_socket(roi_zone zone, int family)
{
	if (!settings()->multipath)
		return -1;

	int fd = netns_socket(zone, family, SOCK_STREAM, IPPROTO_MPTCP);

	if (fd >= 0 || (errno != ENOPROTOOPT && errno != EPROTONOSUPPORT && errno != EINVAL))
		return fd;

	const char *cause = errno == ENOPROTOOPT ? "the sysctl net.mptcp.enabled is 0"
						 : "this host's kernel has no MPTCP";
	enum log_level level = warn_once(&host_lacks_it);

	LOG_AT(level, "multipath is on, but each connection uses one path: %s", cause);
	return -1;
}

/* The entries follow `list`. Returns how many there are, or -1 for plain TCP. */
static int list_subflows(int fd, int what, struct subflow_list *list, uint32_t entry_size)
{
	socklen_t length = (socklen_t)sizeof *list + MAX_SUBFLOWS * entry_size;

	*list = (struct subflow_list){.header_size = sizeof *list, .entry_size = entry_size};
	if (getsockopt(fd, LEVEL_MPTCP, what, list, &length) != 0)
		return -1;
	return (int)MIN(list->count, (uint32_t)MAX_SUBFLOWS);
}

static int list_addresses(int fd, struct subflow_addresses *paths)
{
	struct {
		struct subflow_list list;
		struct subflow_addresses entries[MAX_SUBFLOWS];
	} answer = {0};
	int count = list_subflows(fd, GET_SUBFLOW_ADDRESSES, &answer.list, sizeof *paths);

	memcpy(paths, answer.entries, sizeof answer.entries);
	return count;
}

bool multipath_is_on(int fd)
{
	struct subflow_addresses paths[MAX_SUBFLOWS];

	return list_addresses(fd, paths) >= 0;
}

void multipath_explain_absence(const union address *peer)
{
	static atomic_bool warned;

	if (host_lacks_it)
		return;

	enum log_level level = warn_once(&warned);

	LOG_AT(level,
	       "multipath is on, but the connection with %s uses one path: the peer did not agree to "
	       "MPTCP, or the network removes its option",
	       address_text(peer).text);
}

bool multipath_merge_info(int fd, struct tcp_info *merged)
{
	struct {
		struct subflow_list list;
		struct tcp_info entries[MAX_SUBFLOWS];
	} answer = {0};
	int count = list_subflows(fd, GET_SUBFLOW_INFOS, &answer.list, sizeof *merged);

	*merged =
		(struct tcp_info){.tcpi_last_data_sent = UINT32_MAX, .tcpi_last_ack_recv = UINT32_MAX};
	for (int i = 0; i < count; i++) {
		const struct tcp_info *path = &answer.entries[i];

		/* The first path stays in the list after it has died. */
		if (path->tcpi_state == STATE_CLOSE || path->tcpi_state == STATE_SYN_SENT)
			continue;
		merged->tcpi_state = path->tcpi_state;
		merged->tcpi_segs_in += path->tcpi_segs_in;
		merged->tcpi_probes = MAX(merged->tcpi_probes, path->tcpi_probes);
		merged->tcpi_backoff = MAX(merged->tcpi_backoff, path->tcpi_backoff);
		merged->tcpi_unacked += path->tcpi_unacked;
		merged->tcpi_rtt = MAX(merged->tcpi_rtt, path->tcpi_rtt);
		merged->tcpi_last_data_sent =
			MIN(merged->tcpi_last_data_sent, path->tcpi_last_data_sent);
		merged->tcpi_last_ack_recv = MIN(merged->tcpi_last_ack_recv, path->tcpi_last_ack_recv);
	}
	/* With no path left, it is as if probes had gone unanswered for ever. */
	if (!merged->tcpi_state)
		merged->tcpi_probes = UINT8_MAX;
	return count >= 0;
}

static bool read_only_path(int fd, struct subflow_addresses *path)
{
	socklen_t local = sizeof path->local, peer = sizeof path->peer;

	return getsockname(fd, (struct sockaddr *)&path->local, &local) == 0 &&
	       getpeername(fd, (struct sockaddr *)&path->peer, &peer) == 0;
}

unsigned multipath_describe(int fd, char *text, size_t size)
{
	struct subflow_addresses paths[MAX_SUBFLOWS];
	int count = list_addresses(fd, paths);
	unsigned described = 0;
	union address local, peer;

	if (count < 0)
		count = read_only_path(fd, paths);
	*text = 0;
	for (int i = 0; i < count; i++) {
		size_t length = strlen(text);

		if (address_from_sockaddr(&local, (struct sockaddr *)&paths[i].local) &&
		    address_from_sockaddr(&peer, (struct sockaddr *)&paths[i].peer) &&
		    address_port(&peer))
			stack_format(text + length, size - length, "%s%s to %s",
				     described++ ? ", " : "", address_text(&local).text,
				     address_text(&peer).text);
	}
	return described;
}
