#include "base/random.h"

#include "base/log.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

void random_fill(void *bytes, size_t length)
{
	for (size_t done = 0; done < length;) {
		ssize_t got = getrandom((char *)bytes + done, length - done, 0);

		if (got > 0) {
			done += (size_t)got;
		} else if (errno != EINTR) {
			/* Going on would hand out keys that a peer can guess. */
			log_error("the kernel gives no random bytes: %s", strerror(errno));
			abort();
		}
	}
}
