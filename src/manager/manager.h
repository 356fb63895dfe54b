/* The way into the manager's module, which `roi manager` loads so that no other command pays for
 * libcurl. */
#pragma once

#include <roi/types.h>

struct manager_options {
	const char *listen;
	const char *etcd;   /* or NULL */
	const char *policy; /* or NULL */
};

/* Serves until SIGINT or SIGTERM. Returns the exit status. */
ROI_API int roi_manager_main(const struct manager_options *options);
