/* Moving an arriving payload into registered memory. With the queue pair's lock held. */
#ifndef ROI_SOFT_PLACEMENT_H
#define ROI_SOFT_PLACEMENT_H

#include "drivers/soft/qp.h"
#include "drivers/soft/spans.h"

/* Places what has come of the present arrival at `offset` in `list`, or drops it if `list` is NULL. A
 * message's last bytes are written last, once the payload is proven. LINK_DONE once all has been taken,
 * even if `*refusal` says that it could not be placed. */
enum link_result place_payload(struct qp *qp, const struct buffer_list *list, uint32_t offset,
			       enum refusal *refusal);

#endif
