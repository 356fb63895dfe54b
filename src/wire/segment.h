/* A DDP segment's header in host form: what every link moves, and what the engine acts on. */
#pragma once

#include <stdint.h>

enum { DDP_TAGGED_HEADER = 14, DDP_UNTAGGED_HEADER = 18 };

enum segment_flags {
	SEGMENT_TAGGED = 1 << 0,
	SEGMENT_LAST = 1 << 1,
	/* Only between roi ends. */
	SEGMENT_IMMEDIATE = 1 << 2, /* the Send or Write carries `immediate`, and takes a receive */
	SEGMENT_SOLICITED = 1 << 3, /* such a Write is solicited */
	SEGMENT_WANTS_ACK = 1 << 4, /* the sender is waiting: acknowledge promptly */
	SEGMENT_REPLAY = 1 << 5,    /* the first after CONTROL_NOT_READY or an unfinished message */
	/* Only on a lane, and unseen by its channels. */
	SEGMENT_COPIED = 1 << 6, /* summed in a private copy, and to be proven before it is placed */
	SEGMENT_NOTICE = 1 << 7, /* kept by the sending lane until the other has counted it */
};

enum ddp_queue {
	QUEUE_SEND = 0,
	QUEUE_READ = 1,
	QUEUE_TERMINATE = 2,
	QUEUE_ATOMIC_RESPONSE = 3,
	QUEUE_CONTROL = 4,    /* roi's own, with RDMAP_EXTENSION */
	QUEUE_UNKNOWN = 0xff, /* stands for every number from here up */
};

struct segment {
	uint8_t ulp;	 /* the upper protocol's byte: RDMAP's version and opcode */
	uint8_t flags;	 /* enum segment_flags */
	uint8_t queue;	 /* untagged */
	uint8_t control; /* between roi ends, on QUEUE_CONTROL: enum control_message */
	uint32_t length; /* of the payload */
	union {
		uint64_t tagged_offset;
		struct {
			uint32_t msn;
			uint32_t message_offset;
		};
	};
	uint32_t stag; /* tagged: the buffer; untagged: the upper protocol's word, the STag to
			  invalidate */
	/* The rest travels only between roi ends, and is 0 from others. */
	uint32_t ack; /* how many of the peer's requests have been carried out, modulo 2^32 */
	uint64_t immediate;
	uint32_t message_length; /* of the whole message, so that it is checked before any is placed */
	uint32_t target;	 /* XRC: the shared receive queue; datagrams: the queue pair */
	uint32_t channel;	 /* on a lane; 0 is the lane itself */
};

/* They take no MSN and no buffer, and are valid at any point between segments. */
enum control_message {
	CONTROL_HELLO = 0, /* the link's own, during start-up */
	CONTROL_ACK = 1,   /* nothing but `ack` */
	CONTROL_NOT_READY =
		2,	     /* request `ack` found no receive; `immediate` is the min_rnr_timer code */
	CONTROL_READY = 3,   /* a receive has been posted since */
	CONTROL_GOODBYE = 4, /* the program has disconnected */
	CONTROL_DATAGRAM = 5, /* see wire/datagram.h */
	CONTROL_BUNDLE = 6,   /* see wire/bundle.h */
	CONTROL_RESUME = 7,   /* see drivers/soft/transport/replay.c */
	/* A channel's life. The first two carry a hello. */
	CONTROL_OPEN = 8, /* `immediate` is the listener's door */
	CONTROL_ACCEPT = 9,
	CONTROL_ESTABLISHED = 10, /* the opener takes segments */
	CONTROL_CLOSE = 11,	  /* `immediate` is an enum close_reason */
	/* Of a lane's strands. */
	CONTROL_MARK = 12,   /* the next segment is on strand `immediate` */
	CONTROL_WIDTH = 13,  /* the sender wants `msn`, and has those whose bits `immediate` sets */
	CONTROL_RETIRE = 14, /* the same, and it has sent its last on them */
};
