/* Follows a policy file by reading it, which also sees a swapped link or a change made on another host.
 */
#pragma once

#include "manager/text.h"

struct policy_file {
	const char *path;
	struct text text;    /* what was last reported; none if it could not be read */
	int error;	     /* and then why */
	struct text glimpse; /* a change seen only once, which may be half written */
	bool unsettled;
};

void policy_file_read(struct policy_file *file);

/* Whether `text` has changed. A change counts once two calls in a row have seen it. */
bool policy_file_poll(struct policy_file *file);

void policy_file_close(struct policy_file *file);
