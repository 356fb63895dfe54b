#include "drivers/soft/device/control.h"

#include "base/error.h"
#include "base/guest/leaving.h"

#include <assert.h>
#include <pthread.h>

static pthread_mutex_t mutex;
static struct roi_loop *loop;
static struct roi_loop *(*find_vector_loop)(uint32_t handler_id);
static int cancel_state;
static _Atomic pthread_t holder;

void control_start(struct roi_loop *(*vector_loop)(uint32_t handler_id))
{
	find_vector_loop = vector_loop;
	holder = 0;
	pthread_mutex_init(&mutex, NULL);
	loop = NULL;
}

void control_lock(void)
{
	int state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	pthread_mutex_lock(&mutex);
	cancel_state = state;
	holder = pthread_self();
}

bool control_try_lock(void)
{
	if (pthread_mutex_trylock(&mutex))
		return false;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	holder = pthread_self();
	return true;
}

void control_unlock(void)
{
	int state = cancel_state;

	assert(control_is_mine());
	holder = 0;
	pthread_mutex_unlock(&mutex);
	pthread_setcancelstate(state, NULL);
}

bool control_is_mine(void)
{
	return holder == pthread_self();
}

struct roi_loop *vector_loop_of(uint32_t handler_id)
{
	return find_vector_loop(handler_id);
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
