/* Inside one host nothing is congested, and pacing only slows the sender. BBR turns pacing on when a
 * connection opens, and no later choice turns it off. So where BBR is the default, sockets start with
 * Reno, which every user may choose, and those that turn out to leave the host go back. */
#include "stream/congestion.h"

#include "base/fd.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>

/* Short enough to be atomic. The kernel takes a name with no terminator. */
struct algorithm {
	_Alignas(8) char name[8];
};

static const struct algorithm reno = {"reno"};
static _Atomic struct algorithm deferred;

static struct algorithm algorithm_of(int fd)
{
	struct algorithm algorithm = {0};

	getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, algorithm.name,
		   &(socklen_t){sizeof algorithm.name});
	return algorithm;
}

static void choose(int fd, struct algorithm algorithm)
{
	setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, algorithm.name, sizeof algorithm.name);
}

void congestion_defer(int fd)
{
	struct algorithm usual = algorithm_of(fd);

	if (strncmp(usual.name, "bbr", 3) != 0 || usual.name[sizeof usual.name - 1])
		return;
	deferred = usual;
	choose(fd, reno);
}

void congestion_settle(int fd, bool within_host)
{
	struct algorithm usual = deferred;

	/* A route may have named an algorithm of its own. */
	if (within_host)
		choose(fd, reno);
	else if (usual.name[0] && !strncmp(algorithm_of(fd).name, reno.name, sizeof reno.name))
		choose(fd, usual);
}
