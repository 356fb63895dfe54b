/* The capture file of the pcap setting, holding TCP conversations that are made up for it. */
#pragma once

#include "base/address.h"

#include <roi/status.h>

/* End 0 is the one that dialled. */
struct conversation {
	union address ends[2];
	uint32_t sequence[2];
};

/* Opens the file, if the setting names one, forgetting a parent's. */
roi_status pcap_start(void);
bool pcap_is_on(void);

/* Any thread may make these calls, one at a time for one conversation. */
void pcap_connect(struct conversation *conversation);
void pcap_send(struct conversation *conversation, unsigned from, const uint8_t *bytes, size_t length);
void pcap_close(struct conversation *conversation, unsigned from);
