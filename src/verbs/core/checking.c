/* The findings of the check setting that only verbs has. */
#include "base/checker.h"
#include "base/error.h"
#include "base/module.h"
#include "base/mutex.h"
#include "base/settings.h"
#include "verbs/core/objects.h"

#include <dlfcn.h>
#include <stdio.h>

enum { PATIENCE_SECONDS = 1 };

/* libroi has loaded it by now. */
void checking_join(void)
{
	void *module = settings_want_checks() ? dlopen(CHECKER_MODULE, RTLD_NOW | RTLD_NOLOAD) : NULL;

	if (module)
		checker = dlsym(module, CHECKER_SYMBOL);
}

bool checking_note_misuse(const char *verb, const char *cause)
{
	bool modifies = !strcmp(verb, "ibv_modify_qp");
	char text[2 * CAUSE_SIZE];

	if (!checker ||
	    !(modifies || !strcmp(verb, "ibv_post_send") || !strcmp(verb, "ibv_wr_complete")))
		return false;
	snprintf(text, sizeof(text), "%s: %s", verb, cause);
	checker->found(true, modifies ? "bad-modify" : "bad-request", text);
	return true;
}

void await_acknowledgement(struct acknowledgement_wait *wait, unsigned missing)
{
	char text[CAUSE_SIZE];
	uint64_t deadline = checker && !wait->reported ? clock_now() + PATIENCE_SECONDS * SECOND : 0;

	if (mutex_await(wait->mutex, wait->condition, deadline))
		return;
	wait->reported = true;
	snprintf(text, sizeof(text), "%s has waited %d s for %u event%s to be acknowledged with %s",
		 wait->verb, PATIENCE_SECONDS, missing, PLURAL(missing), wait->remedy);
	/* Another thread may still be dealing with its event. */
	checker->found(pthread_equal(wait->taker, pthread_self()), "unacknowledged", text);
}

void checking_note_close(const struct context *context)
{
	char text[CAUSE_SIZE];
	size_t count = 0;

	if (!checker)
		return;
	pthread_mutex_lock(&face_lock);
	for (int kind = 0; kind < KINDS; kind++)
		LIST_EACH(node, &context->objects[kind])
			count++;
	pthread_mutex_unlock(&face_lock);
	snprintf(text, sizeof(text), "ibv_close_device finds %zu object%s not destroyed", count,
		 PLURAL(count));
	if (count)
		checker->found(false, "leak", text);
}
