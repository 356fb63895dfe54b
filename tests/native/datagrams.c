/* Ranges and clones of datagram queue pairs. */
#include "support.h"

enum { QKEY = 0x1234, RANGE_LOG2 = 2, RANGE = 1 << RANGE_LOG2, SENDERS = 32, ROOM = 64 };

static void send_datagram(struct end *end, roi_qp *qp, uint32_t number)
{
	roi_sge sge = end_sge(end, 0, 4);
	roi_send request = {.opcode = ROI_OP_SEND,
			    .flags = ROI_SEND_SIGNALED,
			    .sge = &sge,
			    .sge_count = 1,
			    .datagram = {.qp_number = number, .qkey = QKEY}};

	OK(roi_ah_create(pd, &home_route, &request.datagram.ah));
	OK(roi_post_send(qp, &request, 1, NULL));
	assert_int_equal(next_completion(end->cq).status, ROI_WC_OK);
	OK(roi_ah_destroy(request.datagram.ah));
}

static void offer_receive(struct end *end, roi_qp *qp)
{
	roi_sge sge = end_sge(end, 0, ROOM);

	OK(roi_post_receive(qp, &(roi_receive){.sge = &sge, .sge_count = 1}, 1, NULL));
}

static roi_qp_attr attr_of(roi_qp *qp)
{
	roi_qp_attr attr = {.size = sizeof(attr)};

	OK(roi_qp_query(qp, &attr, NULL));
	return attr;
}

static roi_qp *clone_of(roi_qp *original, void *context)
{
	roi_qp *qp;

	OK(roi_qp_create(pd,
			 &ROI_STRUCT(roi_qp_attr, .flags = ROI_QP_CLONE, .original = original,
				     .context = context),
			 &qp));
	return qp;
}

static void open_ends(struct end *source, struct end *sink)
{
	end_open(source, ROI_QP_UD, NULL);
	end_open(sink, ROI_QP_UD, NULL);
	OK(roi_qp_start_datagrams(source->qp, QKEY));
	OK(roi_qp_start_datagrams(sink->qp, QKEY));
}

static void a_clone_is_ready_like_its_original(void **state)
{
	struct end source, sink;

	need(ROI_HCA_UD);
	open_ends(&source, &sink);

	roi_qp *clone = clone_of(sink.qp, state);
	assert_int_not_equal(roi_qp_number(clone), roi_qp_number(sink.qp));
	assert_int_equal(attr_of(clone).receive_requests, attr_of(sink.qp).receive_requests);
	offer_receive(&sink, clone);
	send_datagram(&source, source.qp, roi_qp_number(clone));

	roi_completion completion = next_completion(sink.cq);
	assert_int_equal(completion.length, ROI_DATAGRAM_HEADER + 4);
	assert_int_equal(completion.source_qp, roi_qp_number(source.qp));
	assert_ptr_equal(completion.qp_context, state);
	OK(roi_qp_destroy(clone));
	end_close(&source);
	end_close(&sink);
}

/* Gives the place in the range that took a datagram from `sender`. */
static uint32_t place_of_flow(struct end *source, roi_qp *sender, struct end *sink, roi_qp **range)
{
	send_datagram(source, sender, roi_qp_number(range[0]));

	uint32_t place = next_completion(sink->cq).qp_number - roi_qp_number(range[0]);
	assert_in_range(place, 0, RANGE - 1);
	offer_receive(sink, range[place]);
	return place;
}

static void a_range_has_consecutive_numbers_and_spreads_flows(void **state)
{
	struct end source, sink;
	roi_qp *range[RANGE], *senders[SENDERS];
	unsigned places = 0;

	(void)state;
	need(ROI_HCA_QP_RANGES);
	open_ends(&source, &sink);

	roi_qp_attr attr = attr_of(sink.qp);
	OK(roi_qp_create_range(pd, &attr, RANGE_LOG2, range));
	for (uint32_t i = 0; i < RANGE; i++) {
		assert_int_equal(roi_qp_number(range[i]), roi_qp_number(range[0]) + i);
		OK(roi_qp_start_datagrams(range[i], QKEY));
		offer_receive(&sink, range[i]);
	}
	for (int i = 0; i < SENDERS; i++) {
		uint32_t place =
			place_of_flow(&source, senders[i] = clone_of(source.qp, NULL), &sink, range);

		assert_int_equal(place_of_flow(&source, senders[i], &sink, range), place);
		places |= 1U << place;
	}
	assert_true(__builtin_popcount(places) > RANGE / 2);
	for (int i = 0; i < SENDERS; i++)
		OK(roi_qp_destroy(senders[i]));
	for (int i = 0; i < RANGE; i++)
		OK(roi_qp_destroy(range[i]));
	end_close(&source);
	end_close(&sink);
}

static void a_refused_range_makes_nothing(void **state)
{
	roi_qp *range[RANGE];
	struct end end;

	(void)state;
	need(ROI_HCA_QP_RANGES);
	end_open(&end, ROI_QP_UD, NULL);

	roi_qp_attr attr = attr_of(end.qp);
	EXPECT(ROI_LIMIT, roi_qp_create_range(pd, &attr, limits.max_qp_range_log2 + 1, range));
	attr.type = ROI_QP_RC;
	EXPECT(ROI_INVALID, roi_qp_create_range(pd, &attr, RANGE_LOG2, range));
	attr.type = ROI_QP_UD;
	attr.flags = ROI_QP_CLONE;
	attr.original = end.qp;
	EXPECT(ROI_INVALID, roi_qp_create_range(pd, &attr, RANGE_LOG2, range));
	assert_error_names("ROI_QP_CLONE");
	end_close(&end);
}

static void a_flag_that_would_do_nothing_is_refused(void **state)
{
	struct end end;
	roi_qp *qp;

	(void)state;
	need(ROI_HCA_UD | ROI_HCA_PATH_MIGRATION);
	end_open(&end, ROI_QP_UD, NULL);

	roi_qp_attr attr = attr_of(end.qp);
	attr.flags = ROI_QP_FAILOVER;
	EXPECT(ROI_INVALID, roi_qp_create(pd, &attr, &qp));
	attr.flags = ROI_QP_CLONE | ROI_QP_SIGNAL_ALL;
	attr.original = end.qp;
	EXPECT(ROI_INVALID, roi_qp_create(pd, &attr, &qp));
	end_close(&end);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		DEVICE_TEST(a_clone_is_ready_like_its_original),
		DEVICE_TEST(a_range_has_consecutive_numbers_and_spreads_flows),
		DEVICE_TEST(a_refused_range_makes_nothing),
		DEVICE_TEST(a_flag_that_would_do_nothing_is_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
