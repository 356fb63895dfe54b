/* Sockets in other network namespaces. The caller's thread never enters one. */
#ifndef ROI_BASE_NETNS_H
#define ROI_BASE_NETNS_H

#include <roi/types.h>

/* An owned (base/fd.h), non-blocking socket in `zone`, or -1 with errno. */
int netns_socket(roi_zone zone, int domain, int type, int protocol);

#endif
