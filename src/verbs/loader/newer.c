#include "verbs/loader/newer.h"

#include "verbs/core/face.h"

#include <errno.h>
#include <fnmatch.h>

static int refuse_with_errno(void)
{
	return face_refuse("libibverbs", EOPNOTSUPP,
			   "the program called a verb that is newer than roi");
}

static void *refuse_with_null(void)
{
	refuse_with_errno();
	return NULL;
}

static long refuse_with_minus_one(void)
{
	refuse_with_errno();
	return -1;
}

/* Only its name tells what a verb returns. These are libibverbs's habits, and the first match holds. */
static const struct {
	const char *pattern;
	void *refusal;
} habits[] = {
	{"*_str", NULL},
	{"*_to_*_ex", refuse_with_null},
	{"*rate_to_*", NULL},
	{"*_to_ibv_*", NULL},
	{"*_fd", refuse_with_minus_one},
	{"*_index", refuse_with_minus_one},
	{"*_alloc*", refuse_with_null},
	{"*_create*", refuse_with_null},
	{"*_import*", refuse_with_null},
	{"*_open*", refuse_with_null},
	{"*_reg_*", refuse_with_null},
	{"*_get_*_list", refuse_with_null},
	{"*_get_*_name", refuse_with_null},
};

void *newer_verb(const char *name)
{
	for (size_t i = 0; i < COUNT_OF(habits); i++)
		if (!fnmatch(habits[i].pattern, name, 0))
			return habits[i].refusal;
	return refuse_with_errno;
}
