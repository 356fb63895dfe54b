/* Zones, paths, source addresses and the port's events. It runs in namespaces of its own, where the
 * device lives on the interface `near`. */
#include "support.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define IP(lines) (system("PATH=$PATH:/usr/sbin:/sbin; echo '" lines "' | ip -batch -") == 0)
#define SHARED "198.51.100.1"

enum { PORT = 7000 };

static char zone_paths[2][32];
static roi_zone zones[2];

/* Two ways out of each zone: 203.0.113.0/24 is behind both, and the default route behind `left`. */
static void *make_namespace(void *path)
{
	if (unshare(CLONE_NEWNET) ||
	    !IP("link set lo up\n"
		"link add left mtu 1400 type veth peer name right\n"
		"address add " SHARED "/25 dev left\n"
		"address add 198.51.100.129/25 dev right\n"
		"link set left addrgenmode none\nlink set right addrgenmode none\n"
		"link set left up\nlink set right up\n"
		"route add default via 198.51.100.2\n"
		"route add 203.0.113.0/24 via 198.51.100.130 metric 1 mtu 1300\n"
		"route add 203.0.113.0/24 via 198.51.100.2 metric 2"))
		return NULL;
	snprintf(path, sizeof(zone_paths[0]), "/proc/self/fd/%d",
		 open("/proc/thread-self/ns/net", O_RDONLY));
	return path;
}

static int make_namespaces(void **state)
{
	(void)state;
	assert_true(IP("link set lo up\n"
		       "link add near type veth peer name far\n"
		       "link set near addrgenmode none\n"
		       "address add 192.0.2.1/25 dev near\n"
		       "address add 192.0.2.129/25 dev near\n"
		       "link set near up\nlink set far up\n"
		       "route add default via 192.0.2.130"));
	for (int i = 0; i < 2; i++) {
		pthread_t thread;
		void *made;

		pthread_create(&thread, NULL, make_namespace, zone_paths[i]);
		pthread_join(thread, &made);
		assert_non_null(made);
		OK(roi_zone_open(zone_paths[i], &zones[i]));
	}
	return 0;
}

static ino_t current_namespace(void)
{
	struct stat file;

	assert_int_equal(stat("/proc/thread-self/ns/net", &file), 0);
	return file.st_ino;
}

static void assert_address(const struct sockaddr_storage *address, const char *text)
{
	struct sockaddr_in found;
	char found_text[INET_ADDRSTRLEN];

	memcpy(&found, address, sizeof(found));
	assert_int_equal(found.sin_family, AF_INET);
	assert_string_equal(inet_ntop(AF_INET, &found.sin_addr, found_text, sizeof(found_text)), text);
}

static void a_namespace_has_one_zone(void **state)
{
	roi_zone zone;

	(void)state;
	assert_true(zones[0] && zones[1] && zones[0] != zones[1]);
	OK(roi_zone_open(zone_paths[1], &zone));
	assert_int_equal(zone, zones[1]);
	OK(roi_zone_close(zone));
	OK(roi_zone_open("/proc/self/ns/net", &zone));
	assert_int_equal(zone, 0);
	EXPECT(ROI_NOT_FOUND, roi_zone_open("no-such-namespace", &zone));
	EXPECT(ROI_INVALID, roi_zone_open("/proc/self/ns/mnt", &zone));
	EXPECT(ROI_NOT_FOUND, roi_zone_close(12345));
}

static void *open_without_privilege(void *status)
{
	struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
	struct __user_cap_data_struct none[2] = {0};
	roi_zone zone;

	if (syscall(SYS_capset, &header, none) == 0)
		*(roi_status *)status = roi_zone_open(zone_paths[0], &zone);
	return strstr(roi_last_error(), "CAP_SYS_ADMIN") ? status : NULL;
}

static void lacking_the_right_to_enter_is_a_clear_error(void **state)
{
	roi_status status = ROI_OK;
	pthread_t thread;
	void *explained;

	(void)state;
	pthread_create(&thread, NULL, open_without_privilege, &status);
	pthread_join(thread, &explained);
	assert_int_equal(status, ROI_DENIED);
	assert_non_null(explained);
}

static void connect_in_zone(struct pair *pair, roi_zone zone, roi_connection *listener)
{
	struct sockaddr_in address = ipv4_address(SHARED, PORT);
	roi_connection_info info = {.size = sizeof(info)};

	end_open(&pair->a, ROI_QP_RC, NULL);
	end_open(&pair->b, ROI_QP_RC, NULL);
	OK(roi_connection_create(device, &ROI_STRUCT(roi_connection_attr, .zone = zone),
				 &pair->a.connection));
	OK(roi_connection_dial(pair->a.connection, (struct sockaddr *)&address,
			       &ROI_STRUCT(roi_connect_params, .qp = pair->a.qp)));

	roi_event event = await_event(ROI_CONNECT_REQUEST_EVENT, NULL);
	assert_ptr_equal(event.listener, listener);
	pair->b.connection = event.connection;
	OK(roi_connection_query(event.connection, &info));
	assert_int_equal(info.zone, zone);
	OK(roi_connection_accept(event.connection, &ROI_STRUCT(roi_connect_params, .qp = pair->b.qp)));
}

static void one_process_reaches_the_right_server_in_each_zone(void **state)
{
	ino_t before = current_namespace();
	roi_connection *listeners[2];
	struct pair pairs[2];

	(void)state;
	need(ROI_HCA_ZONES);
	for (int i = 0; i < 2; i++)
		OK(roi_listen(device, SHARED, PORT, &ROI_STRUCT(roi_connection_attr, .zone = zones[i]),
			      &listeners[i]));
	for (int i = 0; i < 2; i++) {
		connect_in_zone(&pairs[i], zones[i], listeners[i]);
		post_receive(&pairs[i].b, end_sge(&pairs[i].b, 0, 8));
		post_send(&pairs[i].a, end_sge(&pairs[i].a, 0, 1 + i));
		assert_int_equal(next_completion(pairs[i].b.cq).length, 1 + i);
	}
	for (int i = 0; i < 2; i++) {
		pair_close(&pairs[i]);
		OK(roi_connection_destroy(listeners[i]));
	}
	assert_int_equal(current_namespace(), before);
	EXPECT(ROI_NOT_FOUND,
	       roi_listen(device, SHARED, PORT, &ROI_STRUCT(roi_connection_attr, .zone = 12345),
			  &listeners[0]));
}

static roi_path path_to(const char *host, roi_zone zone)
{
	struct sockaddr_in destination = ipv4_address(host, 0);
	roi_path path = {.size = sizeof(path)};
	struct sockaddr_storage source;

	OK(roi_path_query(device, zone, (struct sockaddr *)&destination, &path));
	OK(roi_route_source(device, zone, (struct sockaddr *)&destination, &source));
	assert_memory_equal(&source, &path.source, sizeof(source));
	return path;
}

static void paths_follow_their_zones_routes(void **state)
{
	struct sockaddr_in6 unrouted = {.sin6_family = AF_INET6,
					.sin6_addr.s6_addr = {0x20, 0x01, 0x0d, 0xb8}};
	roi_path path = path_to("203.0.113.9", 0), alternate = {.size = sizeof(alternate)};

	(void)state;
	need(ROI_HCA_ZONES);
	assert_string_equal(path.interface, "near");
	assert_address(&path.source, "192.0.2.129");

	path = path_to("203.0.113.9", zones[1]);
	assert_string_equal(path.interface, "right");
	assert_address(&path.gateway, "198.51.100.130");
	assert_int_equal(path.mtu, 1300);
	OK(roi_path_query_alternate(device, &path, &alternate));
	assert_int_equal(alternate.zone, zones[1]);
	assert_address(&alternate.source, SHARED);
	assert_int_equal(alternate.mtu, 1400);

	path = path_to("192.0.2.77", zones[1]);
	EXPECT(ROI_UNREACHABLE, roi_path_query_alternate(device, &path, &alternate));
	EXPECT(ROI_UNREACHABLE, roi_path_query(device, zones[0], (struct sockaddr *)&unrouted, &path));
}

static roi_gid ipv4_gid(const char *text)
{
	struct sockaddr_in address = ipv4_address(text, 0);
	roi_gid gid = {.raw = {[10] = 0xff, 0xff}};

	memcpy(&gid.raw[12], &address.sin_addr, 4);
	return gid;
}

static void the_source_query_filters_and_flags_duplicates(void **state)
{
	roi_source_filter filter =
		ROI_STRUCT(roi_source_filter, .gid = ipv4_gid(SHARED), .zone = ROI_ALL_ZONES);
	roi_source *sources;
	uint32_t count;

	(void)state;
	need(ROI_HCA_ZONES);
	OK(roi_source_query(device, &filter, &sources, &count));
	assert_int_equal(count, 2);
	for (int i = 0; i < 2; i++) {
		assert_int_equal(sources[i].zone, zones[i]);
		assert_int_equal(sources[i].flags, ROI_IPADDR_DUPLICATE);
		assert_address(&sources[i].address, SHARED);
	}
	roi_source_free(sources);

	filter = ROI_STRUCT(roi_source_filter, .zone = zones[0], .family = AF_INET, .pkey = 0x7fff);
	OK(roi_source_query(device, &filter, &sources, &count));
	assert_int_equal(count, 3);
	assert_int_equal(sources[0].flags | sources[1].flags | sources[2].flags, 0);
	roi_source_free(sources);
	filter.pkey = 0x8001;
	EXPECT(ROI_NOT_FOUND, roi_source_query(device, &filter, &sources, &count));
	filter = ROI_STRUCT(roi_source_filter, .family = AF_INET6);
	EXPECT(ROI_NOT_FOUND, roi_source_query(device, &filter, &sources, &count));
}

static bool gid_is(uint32_t index, const char *text)
{
	roi_gid_entry entry = {.size = sizeof(entry)};
	roi_gid gid = ipv4_gid(text);

	return roi_gid_query(device, index, &entry) == ROI_OK && !memcmp(&entry.gid, &gid, sizeof(gid));
}

static void await_gid_change(void)
{
	assert_int_equal(await_event(ROI_PORT_CHANGE_EVENT, NULL).port_changes, ROI_PORT_CHANGE_SGID);
}

static void addresses_keep_their_gid_indexes(void **state)
{
	(void)state;
	need_soft_driver();
	assert_string_equal(limits.interface, "near");
	assert_true(gid_is(0, "192.0.2.129") && gid_is(3, "192.0.2.129") && gid_is(4, "192.0.2.1"));
	EXPECT(ROI_NOT_FOUND,
	       roi_gid_query(device, 5, &(roi_gid_entry){.size = sizeof(roi_gid_entry)}));
	assert_true(IP("address add 203.0.113.1/32 dev near"));
	await_gid_change();
	assert_true(gid_is(5, "203.0.113.1"));
	assert_true(IP("address delete 192.0.2.1/25 dev near"));
	await_gid_change();
	assert_true(!gid_is(4, "192.0.2.1") && gid_is(5, "203.0.113.1") && gid_is(0, "192.0.2.129"));
}

static bool port_is_active(void)
{
	roi_port_attr port = {.size = sizeof(port)};

	OK(roi_port_query(device, &port));
	return port.active;
}

static void the_port_follows_its_interface(void **state)
{
	(void)state;
	need_soft_driver();
	if (!port_is_active())
		await_event(ROI_PORT_UP_EVENT, NULL);
	assert_true(IP("link set near down"));
	assert_ptr_equal(await_event(ROI_PORT_DOWN_EVENT, NULL).device, device);
	assert_false(port_is_active());
	assert_true(IP("link set near up"));
	await_event(ROI_PORT_UP_EVENT, NULL);
	assert_true(port_is_active());
}

static int enter_namespaces(char *program)
{
	const char *driver = getenv("ROI_DRIVERS");

	if (driver && *driver) {
		puts("skipped: another driver's devices cannot follow into new namespaces");
		return SKIPPED;
	}
	setenv("ROI_INTERFACE", "near", 1);
	return restart_in_namespace(program);
}

int main(int argc, char **argv)
{
	const struct CMUnitTest tests[] = {
		DEVICE_TEST(a_namespace_has_one_zone),
		DEVICE_TEST(lacking_the_right_to_enter_is_a_clear_error),
		DEVICE_TEST(one_process_reaches_the_right_server_in_each_zone),
		DEVICE_TEST(paths_follow_their_zones_routes),
		DEVICE_TEST(the_source_query_filters_and_flags_duplicates),
		DEVICE_TEST(addresses_keep_their_gid_indexes),
		DEVICE_TEST(the_port_follows_its_interface),
	};

	return argc == 1 ? enter_namespaces(argv[0])
			 : cmocka_run_group_tests(tests, make_namespaces, NULL);
}
