/* What open devices have registered with the fabric manager: services, joins and controllers. They are
 * kept to be given again. */
#pragma once

#include "framework/fabric/node.h"

/* These take the manager's lock themselves. */

/* A join gets the group's values. */
roi_status offer_make(roi_device *device, struct fabric_message *request, uint64_t deadline);

/* Ends the offer of the same kind and key. */
roi_status offer_withdraw(roi_device *device, const struct fabric_message *key, uint64_t deadline);

/* Keep the node in a group while a queue pair is attached to it. They wait for nothing, and cannot
 * fail: what the manager knows of a group does not decide who gets its datagrams. */
void offer_attach(roi_qp *qp, const roi_gid *group);
void offer_detach(roi_qp *qp, const roi_gid *group);

/* These need the lock held. */

void offers_init(void);
void offers_send(uint8_t flags);
void offers_withdraw_all(const struct member *member);
