/* The rules of start-up (RFC 6581) that hold for MPA and SCTP alike. They send and receive nothing. */
#ifndef ROI_LINK_STARTUP_H
#define ROI_LINK_STARTUP_H

#include "link/link.h"
#include "wire/mpa.h"

/* Empty messages name this STag, since some adapters treat 0 specially. */
enum { IDLE_STAG = 1 };

/* The pause before a refused call is made again. `last` is 0 at first. */
uint64_t startup_next_pause(uint64_t last);

/* Sets `peer_offer`. The private data must fit. */
void startup_take_offer(struct link *link, const struct mpa_frame *frame, bool enhanced);

/* The one form of ready-to-receive message to ask for: the best offered, or else our own choice. */
uint8_t startup_choose_rtr(uint8_t offered);

/* The answer to `peer_offer`, which also sets the link's depths. `rtr` is 0 if none is due. */
struct mpa_frame startup_compose_reply(struct link *link, const struct link_offer *ours, uint8_t rtr);

/* Sets the initiator's depths. False if the responder wants more Reads at once than we can take. */
bool startup_adopt_depths(struct link *link, const struct link_offer *ours);

/* Whether it is the whole of the first message on this queue. */
bool startup_is_first_on(const struct segment *segment, enum ddp_queue queue, enum rdmap_opcode opcode);

/* The cause that a Terminate gives, or NULL if it is another message. */
const char *startup_termination(const struct arrival *arrival);

/* Which form of ready-to-receive message it is, or 0. For a Read it fills in `request`. */
uint8_t startup_rtr_form(const struct arrival *arrival, struct read_request *request);

#endif
