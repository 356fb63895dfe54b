/* What roi uses and glibc 2.28 lacks. A build against a glibc before 2.35 puts this ahead of every
 * file. */
#pragma once

#include <netinet/in.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#ifndef SYS_close_range
#define SYS_close_range 436
#endif
#ifndef SYS_epoll_pwait2
#define SYS_epoll_pwait2 441
#endif
#ifndef IPPROTO_MPTCP
#define IPPROTO_MPTCP 262
#endif
#ifndef SO_BINDTOIFINDEX
#define SO_BINDTOIFINDEX 62
#endif
#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

#if !__GLIBC_PREREQ(2, 30)
pid_t gettid(void);
ssize_t getdents64(int fd, void *entries, size_t room);
int pthread_cond_clockwait(pthread_cond_t *condition, pthread_mutex_t *mutex, clockid_t clock,
			   const struct timespec *until);
#endif
#if !__GLIBC_PREREQ(2, 32)
const char *strerrordesc_np(int error);
#endif
