/* What both stacks do alike, by SCTP's sockets API (RFC 6458). Its constants and layouts differ between
 * them, so this is compiled into each, after that stack's own header, `stack_socket` and SET(). */
#pragma once

/* The adaptation indication, and as many streams each way (RFC 5043, 5.1 and 8). True on failure. */
static inline bool set_up_for_ddp(stack_socket socket)
{
	return SET(socket, IPPROTO_SCTP, SCTP_ADAPTATION_LAYER, struct sctp_setadaptation,
		   DDP_ADAPTATION) ||
	       SET(socket, IPPROTO_SCTP, SCTP_INITMSG, struct sctp_initmsg,
		   .sinit_num_ostreams = STREAMS, .sinit_max_instreams = STREAMS,
		   .sinit_max_attempts = patience().retransmissions,
		   .sinit_max_init_timeo = (uint16_t)patience().longest_rto_ms) ||
	       SET(socket, IPPROTO_SCTP, SCTP_RECVRCVINFO, int, 1);
}

static inline void set_timers(stack_socket socket, struct patience wait)
{
	SET(socket, IPPROTO_SCTP, SCTP_NODELAY, int, 1);
	SET(socket, IPPROTO_SCTP, SCTP_RTOINFO, struct sctp_rtoinfo,
	    .srto_initial = wait.longest_rto_ms, .srto_max = wait.longest_rto_ms,
	    .srto_min = SHORTEST_RTO_MS);
	SET(socket, IPPROTO_SCTP, SCTP_ASSOCINFO, struct sctp_assocparams,
	    .sasoc_asocmaxrxt = wait.retransmissions);
}

/* Every chunk is unordered (RFC 5043, 10). */
static inline struct sctp_sndinfo send_info(const struct message *message)
{
	return (struct sctp_sndinfo){
		.snd_sid = message->stream,
		.snd_flags = SCTP_UNORDERED | (message->wants_prompt_ack ? SCTP_SACK_IMMEDIATELY : 0),
		.snd_ppid = htonl(message->protocol)};
}

/* With NOTICE_END, `value` is the association's new state, for the back end to replace. */
static inline struct notice read_notice(const uint8_t *bytes, size_t length, int flags,
					const struct sctp_rcvinfo *info)
{
	if (!(flags & MSG_NOTIFICATION))
		return (struct notice){.kind = NOTICE_DATA,
				       .stream = info->rcv_sid,
				       .protocol = ntohl(info->rcv_ppid),
				       .length = length,
				       .ends_message = flags & MSG_EOR};

	union sctp_notification event = {0};
	const struct sctp_assoc_change *change = &event.sn_assoc_change;

	memcpy(&event, bytes, MIN(length, sizeof event));
	if (event.sn_header.sn_type == SCTP_ADAPTATION_INDICATION)
		return (struct notice){.kind = NOTICE_ADAPTATION,
				       .value = event.sn_adaptation_event.sai_adaptation_ind};
	if (event.sn_header.sn_type != SCTP_ASSOC_CHANGE)
		return (struct notice){.kind = NOTICE_OTHER};
	if (change->sac_state != SCTP_COMM_UP)
		return (struct notice){.kind = NOTICE_END, .value = change->sac_state};
	return (struct notice){.kind = NOTICE_UP,
			       .value = MIN(change->sac_inbound_streams, change->sac_outbound_streams)};
}
