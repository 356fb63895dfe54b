#include "verbs/core/waited.h"

atomic_bool waited_any, waited[WAITED_LIMIT];

void waited_mark(int fd, bool is_so)
{
	if ((unsigned)fd < WAITED_LIMIT)
		waited[fd] = is_so;
	waited_any = true;
}
