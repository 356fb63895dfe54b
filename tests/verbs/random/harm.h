/* What a network does to lanes, done to this process's own TCP connections. */
#ifndef TESTS_VERBS_RANDOM_HARM_H
#define TESTS_VERBS_RANDOM_HARM_H

#include <stdatomic.h>
#include <stdbool.h>

extern struct harm {
	atomic_uint resets, garblings, most_sockets;
} harm;

/* Resets one. Under CRC it may instead put noise into its stream, wherever that has got to. */
void harm_a_lane(void);

/* Whether they are on TCP. */
bool lanes_may_lose(void);

/* Whether they are, and too little has been done yet for the run to prove anything. */
bool harm_is_due(void);

#endif
