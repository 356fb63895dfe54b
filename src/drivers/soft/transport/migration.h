/* Moving a queue pair's connection to another path: by the failover setting, or by InfiniBand's
 * alternate path and migration states. The link does the moving. With the queue pair's lock held. */
#pragma once

#include "drivers/soft/queues/qp.h"

/* Offers to resume, if the queue pair should. */
void migration_offer(const struct qp *qp, struct link_offer *offer);

/* The same for a datagram connection, which the listener of queue pair `number` serves. No lock is
 * needed. */
void migration_offer_for_datagrams(uint32_t number, struct link_offer *offer);

/* Arms the alternate path, once there is both that and a link. */
void migration_arm(struct qp *qp);

/* The program has set the migration state, which was `before`. */
void migration_change(struct qp *qp, roi_migration before);

bool migration_has_alternate(const struct qp *qp);

/* The alternate takes the place of a first path that could not be dialled. The program is told
 * once there is a link. */
void migration_fall_back(struct qp *qp);

/* Tells the program if the link has moved. */
void migration_notice(struct qp *qp);

/* Says what lane the queue pair's channel should take. */
void migration_choose_lane(const struct qp *qp, struct link_place *place);
