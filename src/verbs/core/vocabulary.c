/* libroi's messages name things as the native interface does. A verbs program knows them otherwise. */
#include "verbs/core/objects.h"

#include <stdio.h>

static const struct term {
	const char *native, *verbs;
	const char *only_for; /* how the verb's name starts, or "" */
} terms[] = {
	{"`send_requests`", "max_send_wr", ""},
	{"`receive_requests`", "max_recv_wr", ""},
	{"`send_sge`", "max_send_sge", ""},
	{"`receive_sge`", "max_recv_sge", ""},
	{"`inline_size`", "max_inline_data", ""},
	{"`attr->send_cq`", "send_cq", ""},
	{"`attr->receive_cq`", "recv_cq", ""},
	{"`read_depth`", "initiator_depth", "rdma_"},
	{"`read_depth`", "max_rd_atomic", ""},
	{"`peer_read_depth`", "responder_resources", "rdma_"},
	{"`peer_read_depth`", "max_dest_rd_atomic", ""},
	{"`entries`", "cqe", ""},
	{"`requests`", "max_wr", ""},
	{"`sge`", "sg_list", "ibv_advise_mr"},
	{"`sge`", "max_sge", ""},
	{"`changes`", "the attribute mask", ""},
	{"ROI_QP_UD", "IBV_QPT_UD", ""},
	{"attach anew", "make another", ""},
};

static bool starts_with(const char *text, const char *prefix)
{
	return !strncmp(text, prefix, strlen(prefix));
}

static const struct term *term_at(const char *verb, const char *text)
{
	for (const struct term *term = terms; term < terms + COUNT_OF(terms); term++)
		if (starts_with(text, term->native) && starts_with(verb, term->only_for))
			return term;
	return NULL;
}

void in_verbs_terms(char *to, size_t size, const char *verb, const char *message)
{
	size_t length = 0;

	while (*message && length < size - 1) {
		const struct term *term = term_at(verb, message);

		if (term) {
			length += (size_t)snprintf(to + length, size - length, "%s", term->verbs);
			message += strlen(term->native);
		} else {
			to[length++] = *message++;
		}
	}
	to[MIN(length, size - 1)] = '\0';
}
