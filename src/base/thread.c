#include "base/thread.h"

#include "base/valgrind.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SHORT_SLICE_NS = 100000 };

/* The kernel's sched_attr, whose header clashes with libc's. */
struct scheduling {
	uint32_t size, policy;
	uint64_t flags;
	int32_t nice;
	uint32_t priority;
	uint64_t runtime, deadline, period;
};

struct job {
	const char *name; /* NULL if its creator gives it one */
	void *(*main)(void *);
	void *argument;
};

static cpu_set_t first_cpus;
static struct scheduling first_scheduling;

/* It asks about the main thread, since another may be the one that loads the library. */
static void ask_how_the_process_runs(void)
{
	int saved = errno;

	if (sched_getaffinity(getpid(), sizeof first_cpus, &first_cpus) != 0)
		memset(&first_cpus, 0xff, sizeof first_cpus);
	syscall(SYS_sched_getattr, getpid(), &first_scheduling, sizeof first_scheduling, 0);
	errno = saved;
}

/* Another library's constructor may need it before ours has run. */
__attribute__((constructor)) static void note_the_start(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, ask_how_the_process_runs);
}

const cpu_set_t *process_cpus(void)
{
	note_the_start();
	return &first_cpus;
}

void thread_ask_for_short_slice(void)
{
	struct scheduling now = {0};

	if (syscall(SYS_sched_getattr, 0, &now, sizeof now, 0) || now.policy != SCHED_OTHER)
		return;
	now.runtime = SHORT_SLICE_NS;
	syscall(SYS_sched_setattr, 0, &now, 0);
}

static void *begin(void *argument)
{
	struct job job = *(struct job *)argument;

	free(argument);
	if (job.name)
		pthread_setname_np(pthread_self(), job.name);
	valgrind_note_lasting_thread();
	/* A thread's attributes cannot hold a nice value, or the rarer policies. */
	if (first_scheduling.size)
		syscall(SYS_sched_setattr, 0, &(struct scheduling[]){first_scheduling}, 0);
	return job.main(job.argument);
}

static void set_policy(pthread_attr_t *attr)
{
	int policy = (int)first_scheduling.policy;
	struct sched_param parameters = {.sched_priority = (int)first_scheduling.priority};

	pthread_attr_setinheritsched(attr, PTHREAD_EXPLICIT_SCHED);
	pthread_attr_setschedpolicy(attr, parameters.sched_priority ? policy : SCHED_OTHER);
	pthread_attr_setschedparam(attr, &parameters);
}

/* The thread cannot be left to move itself: behind a real-time parent on one CPU it would not run. */
static int try_create(pthread_t *thread, struct job *job, bool with_cpus, bool with_policy)
{
	pthread_attr_t attr;

	pthread_attr_init(&attr);
	if (with_cpus)
		pthread_attr_setaffinity_np(&attr, sizeof first_cpus, &first_cpus);
	if (with_policy)
		set_policy(&attr);

	int error = pthread_create(thread, &attr, begin, job);

	pthread_attr_destroy(&attr);
	return error;
}

static int create(pthread_t *thread, const char *name, void *(*main)(void *), void *argument)
{
	struct job *job = malloc(sizeof *job);
	sigset_t all, saved;
	int error = ENOMEM;

	if (!job)
		return error;
	note_the_start();
	*job = (struct job){name, main, argument};
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &saved);
	/* The process may since have lost those CPUs, or the right to that policy. */
	for (unsigned without = 0; error && without < 4; without++)
		error = try_create(thread, job, !(without & 2), !(without & 1));
	pthread_sigmask(SIG_SETMASK, &saved, NULL);
	if (error)
		free(job);
	return error;
}

int thread_start(const char *name, void *(*main)(void *), void *argument)
{
	pthread_t thread;
	int error = create(&thread, NULL, main, argument);

	if (error)
		return error;
	pthread_setname_np(thread, name);
	pthread_detach(thread);
	return 0;
}

int thread_call(void *(*main)(void *), void *argument)
{
	pthread_t thread;
	int cancellation;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);

	/* Ours are known by name, and those that it starts inherit this one. */
	int error = create(&thread, "roi-call", main, argument);

	if (!error)
		pthread_join(thread, NULL);
	pthread_setcancelstate(cancellation, NULL);
	return error;
}
