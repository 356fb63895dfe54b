#include "drivers/soft/device/control.h"

#include "base/error.h"
#include "base/guest/leaving.h"

#include <pthread.h>

static pthread_mutex_t mutex;
static struct roi_loop *loop;
static int cancel_state;

void control_start(void)
{
	pthread_mutex_init(&mutex, NULL);
	loop = NULL;
}

void control_lock(void)
{
	int state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	pthread_mutex_lock(&mutex);
	cancel_state = state;
}

bool control_try_lock(void)
{
	if (pthread_mutex_trylock(&mutex))
		return false;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	return true;
}

void control_unlock(void)
{
	int state = cancel_state;

	pthread_mutex_unlock(&mutex);
	pthread_setcancelstate(state, NULL);
}

roi_status control_need_loop(void)
{
	if (!loop && !(loop = loop_create("roi-connect", NULL)))
		return fail(ROI_NO_RESOURCES, "no memory for the connection thread");

	int error = loop_start(loop);

	if (!error)
		error = leaving_serve_on(loop);
	return error ? fail_errno(error, "cannot start the connection thread") : ROI_OK;
}

struct roi_loop *control_loop(void)
{
	return loop;
}
