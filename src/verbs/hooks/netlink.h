/* Sockets of NETLINK_RDMA.
 *
 * One is really of NETLINK_USERSOCK, on which binding, options, waiting and receiving work as they are.
 * The kernel has no end there, and so refuses a request. That is then answered from a second socket.
 * No other call on any socket pays for this. */
#pragma once

#include <stddef.h>
#include <sys/types.h>

/* Takes the result of a call that was to send these bytes, and gives the program's. */
ssize_t netlink_after_sending(ssize_t result, int fd, const void *bytes, size_t length);
