/* A small fabric in namespaces of the test's own. The test and a real manager share one, and a remote
 * node has the other. Two links join them. */
#ifndef ROI_TESTS_NATIVE_FABRIC_LAB_H
#define ROI_TESTS_NATIVE_FABRIC_LAB_H

#include "support.h"

#include <stdlib.h>
#include <sys/types.h>

#define IP(lines) (system("PATH=$PATH:/usr/sbin:/sbin; echo '" lines "' | ip -batch -") == 0)

#define NEAR "192.0.2.1"
#define NEAR_2 "198.51.100.1"
#define FAR "192.0.2.2"
#define FAR_2 "198.51.100.2"
#define NOBODY "192.0.2.99"

/* What the remote node registers. */
#define FAR_SERVICE "store"
#define FAR_GROUP "239.1.1.1"
enum { FAR_PORT = 7000, FAR_QKEY = 0x1234, FAR_CONTROLLERS = 2, MANAGER_PORT = 7470 };

/* The remote node's private data. A request's is the partition to accept it in. */
struct far_buffer {
	uint64_t address;
	uint32_t key;
};

extern pid_t manager_pid, remote_pid;

/* Runs the tests inside the namespaces, or plays the remote node. */
int lab_main(int argc, char **argv, int (*run_all)(void));

/* Each test starts with a manager, an open device and the remote node. */
int lab_open(void **state);
int lab_close(void **state);
#define LAB_TEST(test) cmocka_unit_test_setup_teardown(test, lab_open, lab_close)

/* `policy` goes on from within [fabric]. */
void manager_start(const char *policy);
void manager_reload(const char *policy);
void manager_pause(void);
void remote_start(void);
void process_end(pid_t *pid);

roi_gid gid_of(const char *text);

/* Takes port changes until these have come, and returns all that did. */
uint32_t await_port_changes(uint32_t wanted);

/* Takes notices until this one comes. */
roi_notice await_notice(uint32_t topic);

roi_fabric_attr fabric_attr(void);

/* Takes a new queue pair to ROI_QP_INIT in a partition. */
void enter_partition(roi_qp *qp, uint16_t partition, uint32_t changes);

/* Connects to the remote node in a partition, with failover. */
roi_status connect_far(struct end *end, uint16_t partition);
roi_wc_status write_far(struct end *end);

#endif
