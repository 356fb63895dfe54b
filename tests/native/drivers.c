/* The driver interface and the delivery of events, seen through a driver that does next to nothing. */
#include "../asleep.h"
#include "support.h"

#include <fcntl.h>
#include <pthread.h>
#include <roi/driver.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/time.h>
#include <unistd.h>

static roi_status query_device(roi_device *opened, roi_device_attr *attr)
{
	(void)opened;
	attr->max_pd = attr->max_cq = 2;
	attr->max_cq_entries = 8;
	return ROI_OK;
}

static roi_status create_pd(roi_pd *made, roi_device *opened)
{
	roi_driver_set(made, opened);
	return ROI_OK;
}

static roi_status create_cq(roi_cq *made, roi_device *opened, const roi_cq_attr *attr)
{
	(void)made, (void)opened;
	return attr->entries == 7 ? roi_driver_fail(ROI_FAILURE, "%u is unlucky", attr->entries)
				  : ROI_OK;
}

static const roi_driver_ops ops = {.size = sizeof(ops),
				   .device_query = query_device,
				   .pd_create = create_pd,
				   .cq_create = create_cq};
static const roi_driver driver = {ROI_INTERFACE_VERSION, sizeof(driver), "mock", &ops, NULL};

static sem_t entered, released, finished;

static void attach_to_mock(roi_event_handler *handler)
{
	sem_init(&entered, 0, 0);
	sem_init(&released, 0, 0);
	sem_init(&finished, 0, 0);
	OK(roi_driver_add_device(&driver, "mock0", NULL));
	OK(roi_attach(&ROI_CLIENT(.name = "test", .handler = handler), &client));
	OK(roi_device_open(client, "mock0", &device));
}

static void detach_from_mock(void)
{
	OK(roi_device_close(device));
	OK(roi_detach(client));
	roi_driver_remove_device(&driver, "mock0");
}

static roi_event next_event(roi_event_code code)
{
	roi_event event = {.size = sizeof(event)};

	assert_true(readable_within(roi_event_fd(client), 0));
	OK(roi_event_get(client, 0, &event));
	assert_int_equal(event.code, code);
	return event;
}

static void assert_no_event(void)
{
	assert_false(readable_within(roi_event_fd(client), 0));
	EXPECT(ROI_TIMEOUT, roi_event_get(client, 1, &(roi_event){.size = sizeof(roi_event)}));
}

static roi_cq *make_cq(roi_notifier *notifier, roi_cq_handler *handler)
{
	roi_cq *cq;

	OK(roi_cq_create(device,
			 &ROI_STRUCT(roi_cq_attr, .entries = 1, .notifier = notifier,
				     .handler = handler, .context = &entered),
			 &cq));
	return cq;
}

static void a_driver_of_another_version_is_refused(void **state)
{
	(void)state;
	EXPECT(ROI_BAD_VERSION, roi_driver_add_device(&(roi_driver){.version = 5}, "mock0", NULL));
	assert_error_names("version 5");
	assert_error_names("version 4");
	EXPECT(ROI_INVALID,
	       roi_driver_add_device(&(roi_driver){ROI_INTERFACE_VERSION, sizeof(roi_driver), "unsized",
						   &(roi_driver_ops){.device_query = query_device},
						   NULL},
				     "mock0", NULL));
	assert_error_names("size");
}

static void gaps_in_the_table_are_not_supported(void **state)
{
	roi_completion completion;
	uint32_t count = 1;
	roi_cq *cq;

	(void)state;
	attach_to_mock(NULL);
	EXPECT(ROI_NOT_SUPPORTED,
	       roi_port_query(device, &(roi_port_attr){.size = sizeof(roi_port_attr)}));
	assert_error_names("port_query");
	EXPECT(ROI_FAILURE, roi_cq_create(device, &ROI_STRUCT(roi_cq_attr, .entries = 7), &cq));
	assert_error_names("7 is unlucky");
	cq = make_cq(NULL, NULL);
	EXPECT(ROI_NOT_SUPPORTED, roi_cq_poll(cq, &completion, 1, &count));
	assert_int_equal(count, 0);
	OK(roi_cq_destroy(cq));
	detach_from_mock();
}

static void counts_are_limited_across_the_process(void **state)
{
	roi_device *second;
	roi_pd *pds[3];

	(void)state;
	attach_to_mock(NULL);
	OK(roi_device_open(client, "mock0", &second));
	OK(roi_pd_create(device, &pds[0]));
	OK(roi_pd_create(second, &pds[1]));
	assert_ptr_equal(roi_driver_get(pds[1]), second);
	EXPECT(ROI_NO_RESOURCES, roi_pd_create(device, &pds[2]));
	OK(roi_pd_destroy(pds[1]));
	OK(roi_pd_create(device, &pds[2]));
	OK(roi_pd_destroy(pds[0]));
	OK(roi_pd_destroy(pds[2]));
	OK(roi_device_close(second));
	detach_from_mock();
}

static void clients_hear_of_devices_arriving_and_leaving(void **state)
{
	roi_device *second;

	(void)state;
	attach_to_mock(NULL);
	OK(roi_driver_add_device(&driver, "mock1", NULL));
	EXPECT(ROI_BUSY, roi_driver_add_device(&driver, "mock1", NULL));

	roi_event event = next_event(ROI_DEVICE_ARRIVED_EVENT);
	assert_string_equal(event.device_name, "mock1");
	OK(roi_device_open(client, "mock1", &second));
	roi_driver_remove_device(&driver, "mock1");
	assert_ptr_equal(next_event(ROI_DEVICE_FATAL_EVENT).device, second);
	event = next_event(ROI_DEVICE_LEFT_EVENT);
	assert_string_equal(event.device_name, "mock1");
	EXPECT(ROI_DEVICE_GONE, roi_pd_create(second, &pd));
	OK(roi_device_close(second));
	EXPECT(ROI_NOT_FOUND, roi_device_open(client, "mock1", &second));
	detach_from_mock();
}

static void repeats_merge_and_flags_add_up(void **state)
{
	(void)state;
	attach_to_mock(NULL);
	for (unsigned i = 0; i < 10000; i++) {
		roi_driver_device_event(&driver, "mock0", ROI_PORT_CHANGE_EVENT, 1U << (i % 3));
		roi_driver_device_event(&driver, "mock0", ROI_PORT_DOWN_EVENT, 0);
		roi_driver_device_event(&driver, "mock0", ROI_PORT_UP_EVENT, 0);
	}
	roi_driver_device_event(&driver, "mock0", ROI_PORT_DOWN_EVENT, 0);
	assert_int_equal(next_event(ROI_PORT_CHANGE_EVENT).port_changes, 7);
	next_event(ROI_PORT_UP_EVENT);
	next_event(ROI_PORT_DOWN_EVENT);
	assert_no_event();
	detach_from_mock();
}

static void events_go_with_their_object(void **state)
{
	(void)state;
	attach_to_mock(NULL);

	roi_cq *cq = make_cq(NULL, NULL);
	roi_driver_event(cq, ROI_CQ_ERROR_EVENT, ROI_CQ_OVERRUN);
	roi_event event = next_event(ROI_CQ_ERROR_EVENT);
	assert_ptr_equal(event.cq, cq);
	assert_ptr_equal(event.context, &entered);
	assert_int_equal(event.status, ROI_CQ_OVERRUN);
	roi_driver_event(cq, ROI_CQ_ERROR_EVENT, ROI_CQ_OVERRUN);
	OK(roi_cq_destroy(cq));
	assert_no_event();
	detach_from_mock();
}

static void block_on_event(void *context, const roi_event *event)
{
	(void)context, (void)event;
	sem_post(&entered);
	sem_wait(&released);
}

static void block_on_notification(roi_cq *cq, void *context)
{
	(void)cq;
	block_on_event(context, NULL);
}

static atomic_int destroyer;

static void *destroy_cq(void *cq)
{
	destroyer = gettid();
	if (roi_cq_destroy(cq) == ROI_OK)
		sem_post(&finished);
	return NULL;
}

static void assert_destruction_waits(roi_cq *cq)
{
	pthread_t thread;

	assert_true(comes_within(&entered, PATIENCE_MS));
	destroyer = 0;
	pthread_create(&thread, NULL, destroy_cq, cq);
	assert_true(falls_asleep(&destroyer));
	assert_false(comes_within(&finished, 0));
	sem_post(&released);
	assert_true(comes_within(&finished, PATIENCE_MS));
	pthread_join(thread, NULL);
}

static void each_arrival_is_an_edge_for_epoll(void **state)
{
	struct epoll_event watch = {.events = EPOLLIN | EPOLLET};
	int set = epoll_create1(EPOLL_CLOEXEC);
	roi_notifier *notifier;
	roi_cq *cqs[2];

	(void)state;
	attach_to_mock(NULL);
	OK(roi_notifier_create(device, &notifier));
	assert_int_equal(epoll_ctl(set, EPOLL_CTL_ADD, roi_event_fd(client), &watch), 0);
	assert_int_equal(epoll_ctl(set, EPOLL_CTL_ADD, roi_notifier_fd(notifier), &watch), 0);
	for (size_t i = 0; i < 2; i++) {
		cqs[i] = make_cq(notifier, NULL);
		roi_driver_event(cqs[i], ROI_CQ_ERROR_EVENT, ROI_OK);
		assert_int_equal(epoll_wait(set, &watch, 1, 0), 1);
		roi_driver_notify(cqs[i]);
		assert_int_equal(epoll_wait(set, &watch, 1, 0), 1);
	}
	for (size_t i = 0; i < 2; i++)
		OK(roi_cq_destroy(cqs[i]));
	assert_no_event();
	assert_false(readable_within(roi_notifier_fd(notifier), 0));
	close(set);
	OK(roi_notifier_destroy(notifier));
	detach_from_mock();
}

static void destruction_waits_for_a_running_handler(void **state)
{
	(void)state;
	attach_to_mock(block_on_event);
	assert_int_equal(roi_event_fd(client), -1);

	roi_cq *cq = make_cq(NULL, NULL);
	roi_driver_event(cq, ROI_CQ_ERROR_EVENT, ROI_OK);
	assert_destruction_waits(cq);
	cq = make_cq(NULL, block_on_notification);
	roi_driver_notify(cq);
	assert_destruction_waits(cq);
	detach_from_mock();
}

static void destroy_own_queue(roi_cq *cq, void *context)
{
	(void)context;
	destroy_cq(cq);
}

static void destroy_everything(void *context, const roi_event *event)
{
	(void)context;
	if (!roi_cq_destroy(event->cq) && !roi_device_close(event->device) && !roi_detach(client))
		sem_post(&finished);
}

static void handlers_may_destroy_their_own_objects(void **state)
{
	(void)state;
	attach_to_mock(destroy_everything);
	roi_driver_notify(make_cq(NULL, destroy_own_queue));
	assert_true(comes_within(&finished, PATIENCE_MS));
	roi_driver_event(make_cq(NULL, NULL), ROI_CQ_ERROR_EVENT, ROI_OK);
	assert_true(comes_within(&finished, PATIENCE_MS));
	roi_driver_remove_device(&driver, "mock0");
}

static void exercise_notifier(int descriptor_flags)
{
	roi_notifier *notifier;
	roi_cq *fired;
	void *context;

	OK(roi_notifier_create(device, &notifier));

	roi_cq *first = make_cq(notifier, NULL), *second = make_cq(notifier, NULL);
	int fd = roi_notifier_fd(notifier);
	fcntl(fd, F_SETFL, descriptor_flags);
	EXPECT(ROI_TIMEOUT, roi_notifier_get(notifier, 0, &fired, &context));
	roi_driver_notify(first);
	roi_driver_notify(second);
	OK(roi_notifier_get(notifier, 0, &fired, &context));
	assert_ptr_equal(fired, first);
	assert_ptr_equal(context, &entered);
	assert_true(readable_within(fd, 0));
	OK(roi_cq_destroy(second));
	assert_false(readable_within(fd, 0));
	EXPECT(ROI_BUSY, roi_notifier_destroy(notifier));
	OK(roi_cq_destroy(first));
	OK(roi_notifier_destroy(notifier));
}

static void a_notifier_is_readable_exactly_while_notifications_wait(void **state)
{
	(void)state;
	attach_to_mock(NULL);
	exercise_notifier(0);
	exercise_notifier(O_NONBLOCK);
	detach_from_mock();
}

enum { NOTIFICATIONS = 20000 };

static void *notify_often(void *cq)
{
	for (int i = 0; i < NOTIFICATIONS; i++)
		roi_driver_notify(cq);
	return NULL;
}

static void no_notification_is_lost_between_threads(void **state)
{
	roi_notifier *notifier;
	pthread_t threads[2];
	roi_cq *cqs[2];

	(void)state;
	attach_to_mock(NULL);
	OK(roi_notifier_create(device, &notifier));
	for (int i = 0; i < 2; i++)
		pthread_create(&threads[i], NULL, notify_often, cqs[i] = make_cq(notifier, NULL));
	for (int i = 0; i < 2 * NOTIFICATIONS; i++)
		OK(roi_notifier_get(notifier, i % 2 ? PATIENCE_MS : ROI_FOREVER, NULL, NULL));
	for (int i = 0; i < 2; i++)
		pthread_join(threads[i], NULL);
	assert_false(readable_within(roi_notifier_fd(notifier), 0));
	for (int i = 0; i < 2; i++)
		OK(roi_cq_destroy(cqs[i]));
	OK(roi_notifier_destroy(notifier));
	detach_from_mock();
}

static void ignore_signal(int number)
{
	(void)number;
}

static void a_signal_ends_a_wait(void **state)
{
	struct itimerval often = {{0, 5000}, {0, 5000}};
	roi_notifier *notifier;

	(void)state;
	attach_to_mock(NULL);
	OK(roi_notifier_create(device, &notifier));
	sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore_signal}, NULL);
	setitimer(ITIMER_REAL, &often, NULL);
	EXPECT(ROI_INTERRUPTED, roi_notifier_get(notifier, ROI_FOREVER, NULL, NULL));
	EXPECT(ROI_INTERRUPTED, roi_notifier_get(notifier, PATIENCE_MS, NULL, NULL));
	EXPECT(ROI_INTERRUPTED,
	       roi_event_get(client, ROI_FOREVER, &(roi_event){.size = sizeof(roi_event)}));
	setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
	OK(roi_notifier_destroy(notifier));
	detach_from_mock();
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_driver_of_another_version_is_refused),
		cmocka_unit_test(gaps_in_the_table_are_not_supported),
		cmocka_unit_test(counts_are_limited_across_the_process),
		cmocka_unit_test(clients_hear_of_devices_arriving_and_leaving),
		cmocka_unit_test(repeats_merge_and_flags_add_up),
		cmocka_unit_test(events_go_with_their_object),
		cmocka_unit_test(each_arrival_is_an_edge_for_epoll),
		cmocka_unit_test(destruction_waits_for_a_running_handler),
		cmocka_unit_test(handlers_may_destroy_their_own_objects),
		cmocka_unit_test(a_notifier_is_readable_exactly_while_notifications_wait),
		cmocka_unit_test(no_notification_is_lost_between_threads),
		cmocka_unit_test(a_signal_ends_a_wait),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
