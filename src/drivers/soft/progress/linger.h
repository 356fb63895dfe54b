/* Links that nobody needs any more, closing gracefully so that their last words arrive. */
#pragma once

#include "link/link.h"

void linger_start(void);

/* Takes over a link that nobody watches, for at most the peer-timeout setting. Any lock may be held. */
void linger(struct link *link);

/* Whether any link has output that its transport has not taken yet. */
bool linger_has_output(void);
