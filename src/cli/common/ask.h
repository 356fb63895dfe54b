/* Blocking questions to the fabric's master. Failures leave a message (base/error.h). */
#pragma once

#include "fabric/channel.h"

/* Greets all the managers in the list at once, and keeps the one that is master. */
roi_status ask_connect(const char *managers, struct fabric_channel **channel,
		       struct fabric_welcome *welcome);
void ask_close(struct fabric_channel *channel);

/* Calls `take` with each record of a listing, through all its pages. */
roi_status ask_listing(struct fabric_channel *channel, enum fabric_kind request,
		       void (*take)(const struct fabric_message *record, void *user), void *user);
