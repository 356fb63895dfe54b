/* Attaching, sized structures, accounting and fork(). */
#include "support.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static void another_version_is_refused_before_anything_else_is_read(void **state)
{
	size_t page = (size_t)sysconf(_SC_PAGESIZE);
	char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	roi_client_attr *attr = (void *)(pages + page - offsetof(roi_client_attr, size));
	roi_client *other;

	(void)state;
	mprotect(pages + page, page, PROT_NONE);
	*(uint32_t *)attr = 3;
	EXPECT(ROI_BAD_VERSION, roi_attach(attr, &other));
	assert_error_names("version 3");
	assert_error_names("version 4");
	*(uint32_t *)attr = 5;
	EXPECT(ROI_BAD_VERSION, roi_attach(attr, &other));
	assert_error_names("version 5");
	munmap(pages, 2 * page);
}

static void a_client_needs_a_name_and_a_known_class(void **state)
{
	roi_client *other;

	(void)state;
	EXPECT(ROI_INVALID, roi_attach(&ROI_CLIENT(.name = NULL), &other));
	EXPECT(ROI_INVALID, roi_attach(&ROI_CLIENT(.name = "x", .client_class = 2), &other));
	EXPECT(ROI_INVALID, roi_attach(NULL, &other));
	OK(roi_attach(&ROI_CLIENT(.name = "agent", .client_class = ROI_CLASS_DM_AGENT), &other));
	OK(roi_detach(other));
}

static void an_unknown_device_names_the_known_ones(void **state)
{
	roi_device *other;

	(void)state;
	EXPECT(ROI_NOT_FOUND, roi_device_open(client, "absent7", &other));
	assert_error_names("absent7");
	assert_error_names(limits.name);
}

static void structures_may_be_shorter_or_longer(void **state)
{
	struct {
		roi_cq_attr attr;
		uint64_t newer;
	} longer = {{.size = sizeof(longer), .entries = 4}, 0};
	roi_cq_attr shorter = {.size = offsetof(roi_cq_attr, flags), .entries = 8, .flags = ~0U};
	roi_cq *cq;

	(void)state;
	OK(roi_cq_create(device, &longer.attr, &cq));
	OK(roi_cq_destroy(cq));
	longer.newer = 1;
	EXPECT(ROI_NOT_SUPPORTED, roi_cq_create(device, &longer.attr, &cq));
	EXPECT(ROI_INVALID, roi_cq_create(device, &(roi_cq_attr){.entries = 4}, &cq));
	assert_error_names("size");

	OK(roi_cq_create(device, &shorter, &cq));
	OK(roi_cq_query(cq, &longer.attr));
	assert_int_equal(longer.attr.entries, 8);
	assert_int_equal(longer.attr.size, sizeof(longer));
	assert_int_equal(longer.newer, 0);
	OK(roi_cq_query(cq, &shorter));
	assert_int_equal(shorter.flags, ~0U);
	OK(roi_cq_destroy(cq));
}

static void what_is_in_use_is_kept_and_its_users_are_named(void **state)
{
	struct end one, two;

	(void)state;
	end_open(&one, ROI_QP_RC, NULL);
	end_open(&two, ROI_QP_RC, NULL);
	EXPECT(ROI_BUSY, roi_cq_destroy(one.cq));
	assert_error_names("1 queue pair");
	EXPECT(ROI_BUSY, roi_pd_destroy(pd));
	assert_error_names("2 memory regions, 2 queue pairs");
	EXPECT(ROI_BUSY, roi_device_close(device));
	assert_error_names("1 protection domain, 2 memory regions, 2 completion queues, 2 queue pairs");
	EXPECT(ROI_BUSY, roi_detach(client));
	assert_error_names("1 open device");
	end_close(&one);
	end_close(&two);
}

static void passing_a_limit_names_it(void **state)
{
	roi_cq *cq;
	roi_qp *qp;

	(void)state;
	EXPECT(ROI_LIMIT,
	       roi_cq_create(device, &ROI_STRUCT(roi_cq_attr, .entries = limits.max_cq_entries + 1),
			     &cq));
	OK(roi_cq_create(device, &ROI_STRUCT(roi_cq_attr, .entries = 4), &cq));

	roi_qp_attr attr = ROI_STRUCT(roi_qp_attr, .send_cq = cq, .receive_cq = cq, .send_requests = 1,
				      .inline_size = limits.max_inline + 1);
	EXPECT(ROI_LIMIT, roi_qp_create(pd, &attr, &qp));
	assert_error_names("inline_size");
	attr.inline_size--;
	OK(roi_qp_create(pd, &attr, &qp));
	OK(roi_qp_destroy(qp));
	OK(roi_cq_destroy(cq));
}

static void handles_of_another_kind_or_device_are_refused(void **state)
{
	roi_device *second;
	roi_cq *cq;
	roi_qp *qp;

	(void)state;
	OK(roi_device_open(client, NULL, &second));
	OK(roi_cq_create(second, &ROI_STRUCT(roi_cq_attr, .entries = 4), &cq));
	EXPECT(ROI_INVALID,
	       roi_qp_create(pd, &ROI_STRUCT(roi_qp_attr, .send_cq = cq, .receive_cq = cq), &qp));
	assert_error_names("another open device");
	EXPECT(ROI_INVALID, roi_pd_destroy((roi_pd *)cq));
	EXPECT(ROI_INVALID, roi_pd_destroy(NULL));
	OK(roi_cq_destroy(cq));
	OK(roi_device_close(second));
}

static void every_status_has_a_text(void **state)
{
	(void)state;
	for (roi_status status = ROI_OK; status <= ROI_CQ_OVERRUN; status++)
		assert_string_not_equal(roi_status_text(status), roi_status_text(9999));
	assert_string_not_equal(roi_status_text(ROI_CQ_HID_INVALID), roi_status_text(9999));
	assert_string_not_equal(roi_wc_status_text(ROI_WC_MEM_WIN_BIND_ERR), roi_wc_status_text(9999));
}

static struct pair inherited;

static int use_inherited_handles_and_start_afresh(void)
{
	roi_completion completion;
	uint32_t count = 1;
	roi_pd *other;

	if (roi_cq_poll(inherited.a.cq, &completion, 1, &count) != ROI_FORKED || count != 0 ||
	    roi_post_send(inherited.a.qp, &(roi_send){0}, 1, NULL) != ROI_FORKED ||
	    roi_pd_create(device, &other) != ROI_FORKED)
		return 1;
	/* A failed check must end this child, and not run the other tests in it. */
	setenv("CMOCKA_TEST_ABORT", "1", 1);
	pair_close(&inherited);
	close_device(NULL);
#ifndef __SANITIZE_THREAD__ /* which cannot follow threads that start after such a fork */
	open_device(NULL);
	pair_open(&inherited, ROI_QP_RC);
	return (int)transfer(&inherited.a, ROI_OP_WRITE, end_sge(&inherited.a, 0, 8),
			     (uintptr_t)inherited.b.buffer, roi_mr_remote_key(inherited.b.mr));
#else
	return 0;
#endif
}

static void a_child_leaves_the_parent_alone_and_may_attach_anew(void **state)
{
	(void)state;
	need_soft_driver();
	pair_open(&inherited, ROI_QP_RC);
	assert_int_equal(run_in_child(use_inherited_handles_and_start_afresh), 0);
	assert_int_equal(transfer(&inherited.a, ROI_OP_WRITE, end_sge(&inherited.a, 0, 8),
				  (uintptr_t)inherited.b.buffer, roi_mr_remote_key(inherited.b.mr)),
			 ROI_WC_OK);
	pair_close(&inherited);
}

/* It must be the first. */
static void settings_come_from_calls_until_the_first_attach(void **state)
{
	setenv("ROI_VECTORS", "many", 1);
	setenv("ROI_LINK", "none", 1);
	EXPECT(ROI_BAD_SETTING, roi_setting_set("vector", "3"));
	assert_error_names("did you mean vectors?");
	EXPECT(ROI_BAD_SETTING, roi_setting_set("vectors", "65"));
	assert_error_names("from 0 to 64");
	EXPECT(ROI_BAD_SETTING, roi_setting_set("tls-ca", ""));
	EXPECT(ROI_INVALID, roi_setting_set("vectors", NULL));
	OK(roi_setting_set("vectors", "5"));
	OK(roi_setting_set("vectors", "3"));
	OK(roi_setting_set("link", ""));
	open_device(state);
	assert_int_equal(limits.handler_ids, 3);
	OK(roi_setting_set("vectors", "3"));
	EXPECT(ROI_BAD_STATE, roi_setting_set("vectors", "5"));
	close_device(state);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(settings_come_from_calls_until_the_first_attach),
		DEVICE_TEST(another_version_is_refused_before_anything_else_is_read),
		DEVICE_TEST(a_client_needs_a_name_and_a_known_class),
		DEVICE_TEST(an_unknown_device_names_the_known_ones),
		DEVICE_TEST(structures_may_be_shorter_or_longer),
		DEVICE_TEST(what_is_in_use_is_kept_and_its_users_are_named),
		DEVICE_TEST(passing_a_limit_names_it),
		DEVICE_TEST(handles_of_another_kind_or_device_are_refused),
		DEVICE_TEST(every_status_has_a_text),
		DEVICE_TEST(a_child_leaves_the_parent_alone_and_may_attach_anew),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
