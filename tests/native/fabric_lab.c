#include "fabric_lab.h"

#include "../quiet.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { FAR_ENDS = 16 };

pid_t manager_pid, remote_pid;
static int far_namespace = -1, policy_fd = -1;
static char *program;

roi_gid gid_of(const char *text)
{
	roi_gid gid = {.raw = {[10] = 0xff, 0xff}};

	assert_int_equal(inet_pton(AF_INET, text, &gid.raw[12]), 1);
	return gid;
}

/* Starts a program that ends with this one, and waits for its first line. */
static pid_t spawn(char *const *arguments, int namespace)
{
	int output[2];
	char line[128];

	assert_int_equal(pipe2(output, O_CLOEXEC), 0);

	pid_t pid = fork_when_quiet();
	if (pid == 0) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		signal(SIGPIPE, SIG_IGN);
		dup2(output[1], STDOUT_FILENO);
		if (namespace < 0 || setns(namespace, CLONE_NEWNET) == 0)
			execv(arguments[0], arguments);
		_exit(1);
	}
	close(output[1]);
	assert_true(readable_within(output[0], PATIENCE_MS));
	assert_true(read(output[0], line, sizeof(line)) > 0);
	close(output[0]);
	return pid;
}

void process_end(pid_t *pid)
{
	if (!*pid)
		return;
	kill(*pid, SIGKILL);
	waitpid(*pid, NULL, 0);
	*pid = 0;
}

static void write_policy(const char *policy)
{
	assert_int_equal(ftruncate(policy_fd, 0), 0);
	lseek(policy_fd, 0, SEEK_SET);
	dprintf(policy_fd, "[fabric]\nversion = 1\n%s%s\n",
		strstr(policy, "grace-ms") ? "" : "grace-ms = 0\n", policy);
}

void manager_start(const char *policy)
{
	char path[64], address[] = NEAR;

	write_policy(policy);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", policy_fd);
	manager_pid = spawn(
		(char *[]){ROI_COMMAND, "manager", "--listen", address, "--policy", path, NULL}, -1);
}

void manager_reload(const char *policy)
{
	write_policy(policy);
	kill(manager_pid, SIGHUP);
}

void manager_pause(void)
{
	kill(manager_pid, SIGSTOP);
	assert_int_equal(waitpid(manager_pid, NULL, WUNTRACED), manager_pid);
}

void remote_start(void)
{
	remote_pid = spawn((char *[]){program, "remote", NULL}, far_namespace);
}

int lab_open(void **state)
{
	manager_start("");
	open_device(state);
	/* Opening waits only so long for the manager. */
	OK(roi_notice_subscribe(device, 0, PATIENCE_MS));
	remote_start();
	for (roi_event event = {.size = sizeof(event)}; !roi_event_get(client, 0, &event);)
		;
	return 0;
}

int lab_close(void **state)
{
	process_end(&remote_pid);
	process_end(&manager_pid);
	return close_device(state);
}

uint32_t await_port_changes(uint32_t wanted)
{
	uint32_t changes = 0;

	while (wanted & ~changes)
		changes |= await_event(ROI_PORT_CHANGE_EVENT, NULL).port_changes;
	return changes;
}

roi_notice await_notice(uint32_t topic)
{
	roi_notice notice = {.size = sizeof(notice)};

	do
		OK(roi_notice_get(device, PATIENCE_MS, &notice));
	while (notice.topic != topic);
	return notice;
}

roi_fabric_attr fabric_attr(void)
{
	roi_fabric_attr attr = {.size = sizeof(attr)};

	OK(roi_fabric_query(device, &attr));
	return attr;
}

/* 0 if the port is not in it. */
static uint16_t index_of(uint16_t partition)
{
	uint16_t pkey;

	for (uint16_t i = 0; roi_pkey_query(device, i, &pkey) == ROI_OK; i++)
		if ((pkey & 0x7fff) == partition)
			return i;
	return 0;
}

void enter_partition(roi_qp *qp, uint16_t partition, uint32_t changes)
{
	OK(roi_qp_modify(qp,
			 &ROI_STRUCT(roi_qp_params, .state = ROI_QP_INIT,
				     .pkey_index = index_of(partition), .qkey = FAR_QKEY),
			 ROI_QP_SET_STATE | ROI_QP_SET_PKEY_INDEX | ROI_QP_SET_PORT | changes));
}

static void open_with_failover(struct end *end, uint16_t partition)
{
	roi_qp_attr attr = {.size = sizeof(attr)};

	end_open(end, ROI_QP_RC, NULL);
	OK(roi_qp_query(end->qp, &attr, NULL));
	OK(roi_qp_destroy(end->qp));
	attr.flags |= ROI_QP_FAILOVER;
	OK(roi_qp_create(pd, &attr, &end->qp));
	enter_partition(end->qp, partition, ROI_QP_SET_ACCESS);
}

roi_status connect_far(struct end *end, uint16_t partition)
{
	open_with_failover(end, partition);
	return roi_connect(device, FAR, FAR_PORT, NULL,
			   &ROI_STRUCT(roi_connect_params, .qp = end->qp, .private_data = &partition,
				       .private_data_length = sizeof(partition)),
			   &end->connection);
}

roi_wc_status write_far(struct end *end)
{
	roi_connection_info info = {.size = sizeof(info)};
	struct far_buffer buffer;

	OK(roi_connection_query(end->connection, &info));
	memcpy(&buffer, info.private_data, sizeof(buffer));
	return transfer(end, ROI_OP_WRITE, end_sge(end, 0, 64), buffer.address, buffer.key);
}

/* The remote node. */

static void accept_far(roi_connection *listener, struct end *end)
{
	roi_connection_info info = {.size = sizeof(info)};
	roi_connection *request;
	uint16_t partition;
	roi_path path = {.size = sizeof(path)};
	roi_gid own = gid_of(FAR);

	OK(roi_next_request(listener, ROI_FOREVER, &request));
	OK(roi_connection_query(request, &info));
	memcpy(&partition, info.private_data, sizeof(partition));
	/* The answer follows any new policy that is on its way. */
	roi_path_by_gid(device, &own, 0, PATIENCE_MS, &path);
	open_with_failover(end, partition);
	end->connection = request;

	struct far_buffer buffer;
	memset(&buffer, 0, sizeof(buffer));
	buffer.address = (uintptr_t)end->buffer;
	buffer.key = roi_mr_remote_key(end->mr);
	roi_connection_accept(request,
			      &ROI_STRUCT(roi_connect_params, .qp = end->qp, .private_data = &buffer,
					  .private_data_length = sizeof(buffer)));
}

static void advertise(void)
{
	roi_client *agent;
	roi_device *agents;

	OK(roi_attach(&ROI_CLIENT(.name = "agent", .client_class = ROI_CLASS_DM_AGENT), &agent));
	OK(roi_device_open(agent, NULL, &agents));
	for (uint64_t guid = 1; guid <= FAR_CONTROLLERS; guid++)
		OK(roi_controller_advertise(agents,
					    &(roi_controller){.guid = guid,
							      .io_class = 0x100,
							      .name = "disks",
							      .service_count = 1,
							      .services = {{9, FAR_SERVICE}}},
					    PATIENCE_MS));
}

static int play_remote(void)
{
	static struct end ends[FAR_ENDS];
	roi_connection *listener;

	setenv("ROI_LOG", "off", 0);
	open_device(NULL);
	OK(roi_listen(device, NULL, FAR_PORT, NULL, &listener));
	OK(roi_service_register(device,
				&ROI_STRUCT(roi_service, .name = FAR_SERVICE, .id = 9,
					    .gid = gid_of(FAR), .port = FAR_PORT, .data_length = 3,
					    .data = "abc"),
				PATIENCE_MS));
	OK(roi_group_join(device, &ROI_STRUCT(roi_group, .gid = gid_of(FAR_GROUP), .qkey = FAR_QKEY),
			  PATIENCE_MS));
	advertise();
	puts("ready");
	fflush(stdout);
	for (size_t i = 0; i < FAR_ENDS; i++)
		accept_far(listener, &ends[i]);
	return 1;
}

/* The namespaces. */

static void *make_far_namespace(void *unused)
{
	char commands[1024];

	(void)unused;
	snprintf(commands, sizeof(commands),
		 "PATH=$PATH:/usr/sbin:/sbin; echo 'link set lo up\n"
		 "link add far type veth peer name near netns %d\n"
		 "link add far2 type veth peer name near2 netns %d\n"
		 "link set far addrgenmode none\nlink set far2 addrgenmode none\n"
		 "address add " FAR "/24 dev far\naddress add " FAR_2 "/24 dev far2\n"
		 "link set far up\nlink set far2 up' | ip -batch -",
		 getpid(), getpid());
	if (unshare(CLONE_NEWNET) == 0 && system(commands) == 0)
		far_namespace = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
	return NULL;
}

static bool make_lab(void)
{
	pthread_t thread;

	policy_fd = memfd_create("policy", 0);
	pthread_create(&thread, NULL, make_far_namespace, NULL);
	pthread_join(thread, NULL);
	return far_namespace >= 0 &&
	       IP("link set lo up\n"
		  "link set near addrgenmode none\nlink set near2 addrgenmode none\n"
		  "address add " NEAR "/24 dev near\naddress add " NEAR_2 "/24 dev near2\n"
		  "link set near up\nlink set near2 up");
}

static int enter_namespaces(void)
{
	const char *driver = getenv("ROI_DRIVERS");

	if (driver && *driver) {
		puts("skipped: only the software device follows a manager");
		return SKIPPED;
	}
	unsetenv("ROI_INTERFACE");
	/* Nothing listens at the first. */
	setenv("ROI_MANAGER", NEAR ":7469," NEAR, 1);
	return restart_in_namespace(program);
}

int lab_main(int argc, char **argv, int (*run_all)(void))
{
	program = argv[0];
	if (argc == 1)
		return enter_namespaces();
	if (!strcmp(argv[1], "remote"))
		return play_remote();
	return make_lab() ? run_all() : 1;
}
