/* The stand-in for /dev/infiniband/rdma_cm, as the hooks on libc see it.
 *
 * The stock librdmacm opens that device once for each event channel, and writes the commands of
 * <rdma/rdma_user_cm.h> to it. Here a channel is an eventfd that is readable while events wait. */
#pragma once

#include <stdbool.h>
#include <sys/stat.h>
#include <sys/types.h>

/* A new channel, or -1 with errno. `flags` are open()'s, and `number` is what fstat() will report. */
int cm_open(int flags, dev_t number);

/* Whether `fd` was a channel when last seen. It takes no lock and makes no call. */
bool cm_knows(int fd);

/* The rest are for descriptors that cm_knows(). Each checks that the descriptor has not been replaced
 * by a call that nothing here sees. */

/* Runs a command, and gives what write() returns. False if the write is not a command to a channel. */
bool cm_write(int fd, const void *bytes, size_t length, ssize_t *result);

/* Turns the eventfd's status into the character device's. */
void cm_describe(int fd, struct stat *status);

/* Destroys the channel and its ids. The caller then closes the descriptor. */
void cm_release(int fd);
