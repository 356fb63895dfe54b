/* The fabric manager's queries, notices and reregistration. */
#include "fabric_lab.h"

#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* Being late means having waited for something else, as the default deadline of 5 s. */
enum { SHORT_MS = 50, LATE_MS = 4500 };

#define assert_gid(gid, text) assert_memory_equal((gid).raw, gid_of(text).raw, sizeof(roi_gid))

/* What a query is asked about. */
struct subject {
	const char *address, *other_address, *service, *group;
};

static const struct subject known = {FAR, FAR_2, FAR_SERVICE, FAR_GROUP};
static const struct subject unknown = {NOBODY, NOBODY, "nothing", "239.9.9.9"};
static struct end end;

static uint64_t now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

static roi_path route_to(const char *text)
{
	struct sockaddr_in address = ipv4_address(text, FAR_PORT);
	roi_path path = {.size = sizeof(path)};

	OK(roi_path_query(device, 0, (struct sockaddr *)&address, &path));
	return path;
}

static roi_status check_path(roi_status status, const roi_path *path, const char *to, uint16_t port)
{
	roi_gid_entry source = {.size = sizeof(source)};
	struct sockaddr_in destination = ipv4_address(to, port);
	bool is_first = !strcmp(to, FAR);

	if (status)
		return status;
	assert_gid(path->gid, to);
	assert_memory_equal(&path->destination, &destination, sizeof(destination));
	assert_string_equal(path->interface, is_first ? "near" : "near2");
	assert_int_equal(path->pkey, 0xffff);
	OK(roi_gid_query(device, path->source_gid_index, &source));
	assert_gid(source.gid, is_first ? NEAR : NEAR_2);
	return ROI_OK;
}

static roi_status path_by_gid(const struct subject *subject, int timeout_ms)
{
	roi_path path = {.size = sizeof(path)};
	roi_gid gid = gid_of(subject->address);

	return check_path(roi_path_by_gid(device, &gid, 0, timeout_ms, &path), &path, FAR, 0);
}

static roi_status path_by_service(const struct subject *subject, int timeout_ms)
{
	roi_path path = {.size = sizeof(path)};

	return check_path(roi_path_by_service(device, subject->service, timeout_ms, &path), &path, FAR,
			  FAR_PORT);
}

static roi_status path_by_address(const struct subject *subject, int timeout_ms)
{
	roi_path path = {.size = sizeof(path)};
	struct sockaddr_in address = ipv4_address(subject->address, 5);

	return check_path(
		roi_path_by_address(device, 0, (struct sockaddr *)&address, 0, timeout_ms, &path),
		&path, FAR, 5);
}

static roi_status alternate_by_gid(const struct subject *subject, int timeout_ms)
{
	roi_path primary = route_to(subject->address), path = {.size = sizeof(path)};

	return check_path(roi_alternate_by_gid(device, &primary, NULL, timeout_ms, &path), &path, FAR_2,
			  FAR_PORT);
}

static roi_status alternate_by_address(const struct subject *subject, int timeout_ms)
{
	roi_path primary = route_to(FAR), path = {.size = sizeof(path)};
	struct sockaddr_in address = ipv4_address(subject->other_address, 0);

	return check_path(roi_alternate_by_address(device, &primary, (struct sockaddr *)&address,
						   timeout_ms, &path),
			  &path, FAR_2, FAR_PORT);
}

static roi_status set_alternate(const struct subject *subject, int timeout_ms)
{
	roi_path path = route_to(subject->other_address);

	return roi_alternate_set(end.qp, &path, timeout_ms);
}

static roi_status companions(const struct subject *subject, int timeout_ms)
{
	roi_gid gid = gid_of(subject->other_address), others[ROI_MAX_NODE_GIDS];
	uint32_t count;
	roi_status status = roi_node_companions(device, &gid, timeout_ms, others, &count);

	if (!status) {
		assert_int_equal(count, 1);
		assert_gid(others[0], FAR);
	}
	return status;
}

static roi_status node_information(const struct subject *subject, int timeout_ms)
{
	roi_gid gid = gid_of(subject->address);
	roi_node node = {.size = sizeof(node)};
	roi_status status = roi_node_query(device, &gid, timeout_ms, &node);

	if (!status) {
		assert_int_equal(node.pid, remote_pid);
		assert_string_equal(node.program, "native_fabric");
	}
	return status;
}

static roi_status join(const struct subject *subject, int timeout_ms)
{
	roi_group group = ROI_STRUCT(roi_group, .gid = gid_of(subject->group));
	roi_status status = roi_group_join(device, &group, timeout_ms);

	if (!status) {
		assert_int_equal(group.qkey, FAR_QKEY);
		assert_int_equal(group.members, 2);
	}
	return status;
}

static roi_status leave(const struct subject *subject, int timeout_ms)
{
	roi_gid gid = gid_of(subject->group);

	return roi_group_leave(device, &gid, timeout_ms);
}

static uint32_t members_of(const char *text)
{
	roi_gid gid = gid_of(text);
	roi_group group = {.size = sizeof(group)};
	roi_status status = roi_group_query(device, &gid, PATIENCE_MS, &group);

	assert_true(status == ROI_OK || status == ROI_NOT_FOUND);
	return group.members;
}

static roi_status query_group(const struct subject *subject, int timeout_ms)
{
	roi_gid gid = gid_of(subject->group);
	roi_group group = {.size = sizeof(group)};
	roi_status status = roi_group_query(device, &gid, timeout_ms, &group);

	if (!status)
		assert_int_equal(group.members, 1);
	return status;
}

static roi_status offer(roi_device *owner, const char *name, uint64_t id, int timeout_ms)
{
	roi_service service = ROI_STRUCT(roi_service, .id = id, .port = 1);

	snprintf(service.name, sizeof(service.name), "%s", name);
	return roi_service_register(owner, &service, timeout_ms);
}

static roi_status find(const char *name)
{
	return roi_service_query(device, name, PATIENCE_MS,
				 &(roi_service){.size = sizeof(roi_service)});
}

static roi_status register_service(const struct subject *subject, int timeout_ms)
{
	return offer(device, subject->group, 1, timeout_ms);
}

#define QUERY(run, looks_up)        \
	{                           \
#run, run, looks_up \
	}
static const struct query {
	const char *name;
	roi_status (*run)(const struct subject *subject, int timeout_ms);
	bool looks_up;
} queries[] = {
	QUERY(path_by_gid, true),
	QUERY(path_by_service, true),
	QUERY(path_by_address, true),
	QUERY(alternate_by_gid, true),
	QUERY(alternate_by_address, true),
	QUERY(set_alternate, true),
	QUERY(companions, true),
	QUERY(node_information, true),
	QUERY(join, false),
	QUERY(leave, false),
	QUERY(query_group, true),
	QUERY(register_service, false),
};

static void expect_query(const struct query *query, const struct subject *subject, int timeout_ms,
			 roi_status wanted)
{
	expect_status(wanted, query->run(subject, timeout_ms), query->name, __FILE__, __LINE__);
}

static void each_query_succeeds_finds_nothing_or_times_out(void **state)
{
	const struct query *last = queries + sizeof(queries) / sizeof(*queries);

	(void)state;
	OK(connect_far(&end, 0x7fff));
	for (const struct query *query = queries; query < last; query++) {
		expect_query(query, &known, PATIENCE_MS, ROI_OK);
		if (query->looks_up)
			expect_query(query, &unknown, PATIENCE_MS, ROI_NOT_FOUND);
	}
	manager_pause();
	for (const struct query *query = queries; query < last; query++) {
		uint64_t start = now_ms();

		expect_query(query, &known, SHORT_MS, ROI_IBMF_TIMEOUT);
		assert_in_range(now_ms() - start, SHORT_MS, LATE_MS);
	}
	process_end(&manager_pid);
	for (const struct query *query = queries; query < last; query++)
		expect_query(query, &unknown, 1, ROI_IBMF_TIMEOUT);
	assert_int_equal(write_far(&end), ROI_WC_OK);
	end_close(&end);
}

static void a_connection_migrates_to_the_alternate_that_was_set(void **state)
{
	roi_qp_report report = {.size = sizeof(report)};

	(void)state;
	OK(connect_far(&end, 0x7fff));
	OK(set_alternate(&known, PATIENCE_MS));
	OK(roi_qp_modify(end.qp, &ROI_STRUCT(roi_qp_params, .migration = ROI_MIGRATED),
			 ROI_QP_SET_MIGRATION));
	await_event(ROI_QP_MIGRATED_EVENT, NULL);
	assert_int_equal(write_far(&end), ROI_WC_OK);
	OK(roi_qp_inspect(end.qp, &report));
	assert_non_null(strstr(report.peer, FAR_2));
	end_close(&end);
}

static void an_update_repeated_after_a_timeout_makes_no_duplicate(void **state)
{
	(void)state;
	manager_pause();
	for (int i = 0; i < 2; i++) {
		EXPECT(ROI_IBMF_TIMEOUT, offer(device, "mine", 1, 1));
		EXPECT(ROI_IBMF_TIMEOUT, join(&known, 1));
	}
	kill(manager_pid, SIGCONT);
	OK(offer(device, "mine", 1, PATIENCE_MS));
	OK(join(&known, PATIENCE_MS));
	OK(roi_service_deregister(device, "mine", 1, PATIENCE_MS));
	EXPECT(ROI_NOT_FOUND, find("mine"));
	for (int i = 0; i < 2; i++) {
		OK(leave(&known, PATIENCE_MS));
		assert_int_equal(members_of(FAR_GROUP), 1);
	}
}

static void notices_tell_of_nodes_groups_and_the_manager(void **state)
{
	roi_notice notice = {.size = sizeof(notice)};
	roi_node node = {.size = sizeof(node)};
	roi_gid far = gid_of(FAR);

	(void)state;
	OK(roi_node_query(device, &far, PATIENCE_MS, &node));
	OK(roi_notice_subscribe(device, 2 * ROI_NOTICE_MANAGER_BACK - 1, PATIENCE_MS));
	EXPECT(ROI_TIMEOUT, roi_notice_get(device, 0, &notice));
	process_end(&remote_pid);
	await_event(ROI_NOTICE_EVENT, NULL);
	assert_gid(await_notice(ROI_NOTICE_GROUP_DELETED).gid, FAR_GROUP);
	assert_int_equal(await_notice(ROI_NOTICE_NODE_WENT).node, node.id);
	process_end(&manager_pid);
	await_notice(ROI_NOTICE_MANAGER_LOST);
	assert_false(fabric_attr().registered);
	manager_start("");
	await_notice(ROI_NOTICE_MANAGER_BACK);
	/* Its answer shows that the subscription before it has been replayed. */
	EXPECT(ROI_NOT_FOUND, find(FAR_SERVICE));
	remote_start();
	assert_int_not_equal(await_notice(ROI_NOTICE_NODE_CAME).node, node.id);
	assert_gid(await_notice(ROI_NOTICE_GROUP_CREATED).gid, FAR_GROUP);
}

static void only_the_latest_notices_wait(void **state)
{
	roi_notice notice = {.size = sizeof(notice)};

	(void)state;
	OK(roi_notice_subscribe(device, ROI_NOTICE_GROUP_CREATED, PATIENCE_MS));
	for (int i = 0; i < 260; i++) {
		OK(roi_group_join(device, &ROI_STRUCT(roi_group, .gid = gid_of(unknown.group)),
				  PATIENCE_MS));
		OK(leave(&unknown, PATIENCE_MS));
	}
	for (int i = 0; i < 256; i++) {
		OK(roi_notice_get(device, 0, &notice));
		assert_int_equal(notice.missed, i ? 0 : 4);
	}
	EXPECT(ROI_TIMEOUT, roi_notice_get(device, 0, &notice));
}

static void a_new_master_hears_it_all_again(void **state)
{
	uint64_t first = fabric_attr().master;
	roi_service service = {.size = sizeof(service)};

	(void)state;
	OK(offer(device, "mine", 1, PATIENCE_MS));
	OK(offer(device, "withdrawn", 1, PATIENCE_MS));
	OK(join(&known, PATIENCE_MS));
	process_end(&manager_pid);
	EXPECT(ROI_IBMF_TIMEOUT, offer(device, "late", 1, 0));
	EXPECT(ROI_IBMF_TIMEOUT, roi_service_deregister(device, "withdrawn", 1, 0));
	manager_start("grace-ms = 3000");
	/* The grace period holds back "not found" until the remote node is back. */
	OK(roi_service_query(device, FAR_SERVICE, PATIENCE_MS, &service));
	assert_memory_equal(service.data, "abc", 4);
	assert_int_equal(await_port_changes(ROI_PORT_CHANGE_SM_LID), ROI_PORT_CHANGE_SM_LID);
	await_event(ROI_CLNT_REREG_EVENT, NULL);
	assert_int_not_equal(fabric_attr().master, first);
	OK(find("mine"));
	OK(find("late"));
	EXPECT(ROI_NOT_FOUND, find("withdrawn"));
	assert_int_equal(members_of(FAR_GROUP), 2);
}

static void a_device_opens_while_the_manager_is_away(void **state)
{
	for (int is_paused = 1; is_paused >= 0; is_paused--) {
		close_device(state);
		if (is_paused)
			manager_pause();
		else
			process_end(&manager_pid);

		uint64_t start = now_ms();
		open_device(state);
		assert_in_range(now_ms() - start, 0, 1000 + LATE_MS);
		assert_false(fabric_attr().registered);
	}
	EXPECT(ROI_IBMF_TIMEOUT, offer(device, "early", 1, 1));
	assert_error_names(NEAR);
	manager_start("");
	await_port_changes(ROI_PORT_CHANGE_SM_LID);
	OK(find("early"));
}

static void offers_end_with_the_last_device_that_made_them(void **state)
{
	roi_device *other;

	(void)state;
	OK(roi_device_open(client, NULL, &other));
	OK(offer(device, "both", 1, PATIENCE_MS));
	OK(offer(other, "both", 1, PATIENCE_MS));
	OK(offer(other, "its own", 1, PATIENCE_MS));
	OK(roi_device_close(other));
	OK(find("both"));
	EXPECT(ROI_NOT_FOUND, find("its own"));
}

static void a_node_is_in_a_group_while_it_has_joined_or_attached(void **state)
{
	roi_group group = ROI_STRUCT(roi_group, .gid = gid_of(unknown.group));
	struct end ends[2];

	(void)state;
	for (int i = 0; i < 2; i++) {
		end_open(&ends[i], ROI_QP_UD, NULL);
		OK(roi_qp_start_datagrams(ends[i].qp, 77));
		OK(roi_multicast_attach(ends[i].qp, &group.gid));
		OK(roi_multicast_attach(ends[i].qp, &group.gid));
	}
	process_end(&manager_pid);
	manager_start("");
	await_event(ROI_CLNT_REREG_EVENT, NULL);
	assert_int_equal(members_of(unknown.group), 1);
	OK(roi_group_join(device, &group, PATIENCE_MS));
	assert_int_equal(group.qkey, 77);
	OK(leave(&unknown, PATIENCE_MS));
	for (int i = 0; i < 2; i++) {
		assert_int_equal(members_of(unknown.group), 1);
		OK(roi_multicast_detach(ends[i].qp, &group.gid));
	}
	assert_int_equal(members_of(unknown.group), 0);

	OK(roi_multicast_attach(ends[0].qp, &group.gid));
	assert_int_equal(members_of(unknown.group), 1);
	OK(roi_group_join(device, &group, PATIENCE_MS));
	OK(roi_multicast_detach(ends[0].qp, &group.gid));
	assert_int_equal(members_of(unknown.group), 1);
	end_close(&ends[0]);
	end_close(&ends[1]);
}

static void only_an_agent_advertises_controllers_and_all_list_them(void **state)
{
	roi_gid far = gid_of(FAR_2), near = gid_of(NEAR);
	roi_controller *list;
	uint32_t count;

	(void)state;
	EXPECT(ROI_DENIED, roi_controller_advertise(device, &(roi_controller){.name = "no"}, 0));
	EXPECT(ROI_NOT_FOUND, roi_controller_list(device, &near, PATIENCE_MS, &list, &count));
	OK(roi_controller_list(device, &far, PATIENCE_MS, &list, &count));
	assert_int_equal(count, FAR_CONTROLLERS);
	assert_int_equal(list[1].guid, 2);
	assert_int_equal(list[1].io_class, 0x100);
	assert_string_equal(list[1].services[0].name, FAR_SERVICE);
	roi_controller_free(list);

	roi_client *agent;
	roi_device *agents;
	OK(roi_attach(&ROI_CLIENT(.name = "agent", .client_class = ROI_CLASS_DM_AGENT), &agent));
	OK(roi_device_open(agent, NULL, &agents));
	OK(roi_controller_advertise(agents, &(roi_controller){.guid = 7, .name = "tape"}, PATIENCE_MS));
	OK(roi_controller_list(device, NULL, PATIENCE_MS, &list, &count));
	assert_int_equal(count, FAR_CONTROLLERS + 1);
	roi_controller_free(list);
	OK(roi_controller_withdraw(agents, 7, PATIENCE_MS));
	EXPECT(ROI_NOT_FOUND, roi_controller_list(device, &near, PATIENCE_MS, &list, &count));
	OK(roi_device_close(agents));
	OK(roi_detach(agent));
}

static void bad_requests_are_refused_and_not_kept(void **state)
{
	roi_path primary = route_to(FAR), path = {.size = sizeof(path)};
	roi_gid near = gid_of(NEAR_2), far = gid_of(FAR);

	(void)state;
	EXPECT(ROI_INVALID, offer(device, "", 1, PATIENCE_MS));
	EXPECT(ROI_INVALID, roi_path_by_gid(device, &(roi_gid){{0}}, 0, PATIENCE_MS, &path));
	EXPECT(ROI_DENIED, roi_path_by_gid(device, &far, 0x10, PATIENCE_MS, &path));
	EXPECT(ROI_INVALID, roi_alternate_by_gid(device, &primary, &near, PATIENCE_MS, &path));
	EXPECT(ROI_INVALID, roi_group_join(device, &ROI_STRUCT(roi_group, .gid = far), PATIENCE_MS));
	EXPECT(ROI_INVALID,
	       roi_group_join(device, &ROI_STRUCT(roi_group, .gid = gid_of(FAR_GROUP), .qkey = 1),
			      PATIENCE_MS));
	EXPECT(ROI_INVALID, roi_notice_subscribe(device, 1 << 20, PATIENCE_MS));
	for (uint64_t id = 0; id < 256; id++)
		OK(offer(device, "many", id, PATIENCE_MS));
	EXPECT(ROI_LIMIT, offer(device, "many", 256, PATIENCE_MS));
	process_end(&remote_pid);
	process_end(&manager_pid);
	manager_start("");
	await_event(ROI_CLNT_REREG_EVENT, NULL);
	assert_int_equal(members_of(FAR_GROUP), 0);
	OK(roi_path_by_service(device, "many", PATIENCE_MS, &path));
}

static uint64_t parents_node;

static int register_anew(void)
{
	roi_service service = {.size = sizeof(service)};

	if (offer(device, "child", 1, 0) != ROI_FORKED || roi_device_close(device) ||
	    roi_attach(&ROI_CLIENT(.name = "child"), &client) || roi_device_open(client, NULL, &device))
		return 1;
	return offer(device, "child", 1, PATIENCE_MS) ||
	       roi_service_query(device, "child", PATIENCE_MS, &service) ||
	       service.node == parents_node;
}

static void a_child_of_fork_is_another_node(void **state)
{
	(void)state;
	parents_node = fabric_attr().node;
	OK(offer(device, "mine", 1, PATIENCE_MS));
	OK(roi_notice_subscribe(device, ROI_NOTICE_NODE_WENT, PATIENCE_MS));
	assert_int_equal(run_in_child(register_anew), 0);
	assert_int_not_equal(await_notice(ROI_NOTICE_NODE_WENT).node, parents_node);
	EXPECT(ROI_NOT_FOUND, find("child"));
	OK(find("mine"));
}

struct watcher {
	sem_t done;
	roi_status status;
};

static void query_from_handler(void *context, const roi_event *event)
{
	struct watcher *watcher = context;
	roi_service service = {.size = sizeof(service)};

	if (event->code != ROI_CLNT_REREG_EVENT)
		return;
	watcher->status = roi_service_query(event->device, "mine", PATIENCE_MS, &service);
	sem_post(&watcher->done);
}

static void a_handler_may_wait_for_the_manager(void **state)
{
	struct watcher watcher;
	roi_client *watching;
	roi_device *watched;

	(void)state;
	sem_init(&watcher.done, 0, 0);
	OK(roi_attach(&ROI_CLIENT(.name = "w", .handler = query_from_handler, .context = &watcher),
		      &watching));
	OK(roi_device_open(watching, NULL, &watched));
	OK(offer(device, "mine", 1, PATIENCE_MS));
	process_end(&manager_pid);
	manager_start("");
	assert_true(comes_within(&watcher.done, PATIENCE_MS));
	OK(roi_device_close(watched));
	OK(roi_detach(watching));
	OK(watcher.status);
}

static int run_all(void)
{
	const struct CMUnitTest tests[] = {
		LAB_TEST(each_query_succeeds_finds_nothing_or_times_out),
		LAB_TEST(a_connection_migrates_to_the_alternate_that_was_set),
		LAB_TEST(an_update_repeated_after_a_timeout_makes_no_duplicate),
		LAB_TEST(notices_tell_of_nodes_groups_and_the_manager),
		LAB_TEST(only_the_latest_notices_wait),
		LAB_TEST(a_new_master_hears_it_all_again),
		LAB_TEST(a_device_opens_while_the_manager_is_away),
		LAB_TEST(offers_end_with_the_last_device_that_made_them),
		LAB_TEST(a_node_is_in_a_group_while_it_has_joined_or_attached),
		LAB_TEST(only_an_agent_advertises_controllers_and_all_list_them),
		LAB_TEST(bad_requests_are_refused_and_not_kept),
		LAB_TEST(a_child_of_fork_is_another_node),
		LAB_TEST(a_handler_may_wait_for_the_manager),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(int argc, char **argv)
{
	return lab_main(argc, argv, run_all);
}
