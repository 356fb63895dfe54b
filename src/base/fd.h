/* The library's descriptors. They are close-on-exec, a child of fork() closes them, and when there
 * are many they move above the program's own, raising the soft limit if need be. */
#ifndef ROI_BASE_FD_H
#define ROI_BASE_FD_H

/* Wraps a call that makes a close-on-exec descriptor without blocking: FD_OWN(eventfd(0, EFD_CLOEXEC)).
 * Gives the descriptor, perhaps renumbered, or -1 with errno. No fork() comes in between. */
#define FD_OWN(call) (fd_own_begin(), fd_own_end(call))

void fd_own_begin(void);
int fd_own_end(int fd);

/* Closes an owned descriptor, keeping errno. -1 is ignored. */
void fd_close(int fd);

/* Rises in a child of fork(). State made under another generation is the parent's. */
extern unsigned fork_generation;

/* Starts counting forks, as the first FD_OWN does. */
void fd_follow_forks(void);

#endif
