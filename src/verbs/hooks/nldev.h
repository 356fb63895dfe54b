/* The kernel's answers on NETLINK_RDMA, which `rdma` asks for. */
#pragma once

#include <linux/netlink.h>
#include <stdbool.h>
#include <stddef.h>

/* No reader's buffer is smaller. */
enum { DATAGRAM_SIZE = 4096 };

union datagram {
	struct nlmsghdr header; /* of its one message */
	char bytes[DATAGRAM_SIZE];
};

/* All zeros is empty. The caller frees `datagrams`. */
struct replies {
	union datagram *datagrams;
	size_t count;
};

/* Adds all that answers a request from the socket of that address. False if there is no memory. */
bool nldev_answer(const struct nlmsghdr *request, unsigned address, struct replies *replies);
