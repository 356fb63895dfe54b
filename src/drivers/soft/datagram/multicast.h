/* Multicast datagrams, as UDP packets to IP multicast groups, under the multicast-rate setting. */
#pragma once

#include "drivers/soft/datagram/flow.h"

void multicast_start(void);

/* Joins the groups on interfaces that have come since. With no lock held. */
void multicast_follow_interfaces(void);

/* Delivers what has waited for the policy. With the control lock held. */
void multicast_wake(void);

/* Fails, with the reason, if the settings rule multicast out. */
roi_status multicast_check_allowed(void);

bool gid_is_multicast(const roi_gid *gid);

roi_status multicast_attach(roi_qp *handle, const roi_gid *gid);
roi_status multicast_detach(roi_qp *handle, const roi_gid *gid);

enum flow_result multicast_send(const struct nic *nic, const struct destination *to,
				const struct datagram *datagram, const uint8_t *payload);
