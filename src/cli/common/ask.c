#include "cli/common/ask.h"

#include "base/clock.h"
#include "base/error.h"
#include "fabric/endpoint.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PATIENCE_SECONDS = 3, POLL_MS = 100, REQUEST_ID = 1, MAX_RECORDS = 1 << 20 };

struct candidates {
	struct fabric_endpoints endpoints;
	struct fabric_channel *channels[FABRIC_MAX_MANAGERS]; /* NULL once ruled out */
	size_t left;
	char causes[CAUSE_SIZE];
};

static void wait_for(struct fabric_channel *const *channels, size_t count)
{
	struct pollfd polled[FABRIC_MAX_MANAGERS];
	bool has_input = false;

	for (size_t i = 0; i < count; i++)
		polled[i] = !channels[i]
				    ? (struct pollfd){.fd = -1}
				    : (struct pollfd){channels[i]->stream->fd,
						      (short)fabric_channel_events(channels[i]), 0};
	for (size_t i = 0; i < count; i++)
		has_input |= channels[i] && channels[i]->stream->has_input;
	poll(polled, count, has_input ? 0 : POLL_MS);
	for (size_t i = 0; i < count; i++)
		if (channels[i])
			fabric_channel_on_event(channels[i], (uint32_t)polled[i].revents);
}

void ask_close(struct fabric_channel *channel)
{
	if (channel)
		fabric_channel_close(channel);
	free(channel);
}

static void rule_out(struct candidates *candidates, size_t index, const char *cause)
{
	size_t used = strlen(candidates->causes);

	snprintf(candidates->causes + used, sizeof candidates->causes - used, "%s%s: %.150s",
		 used ? "; " : "", address_text(&candidates->endpoints.addresses[index]).text, cause);
	ask_close(candidates->channels[index]);
	candidates->channels[index] = NULL;
	candidates->left--;
}

static void greet(struct candidates *candidates, size_t index)
{
	struct stream_route route = {.peer = candidates->endpoints.addresses[index]};
	struct fabric_channel *channel = candidates->channels[index] = calloc(1, sizeof *channel);

	if (!channel || !fabric_channel_dial(channel, &route, NULL, REQUEST_ID))
		rule_out(candidates, index, channel ? error_message() : "out of memory");
}

static bool has_welcomed(struct candidates *candidates, size_t index, struct fabric_welcome *welcome)
{
	struct fabric_channel *channel = candidates->channels[index];
	struct fabric_message message;

	if (!channel)
		return false;
	if (!fabric_channel_receive(channel, &message)) {
		if (!fabric_channel_flush(channel))
			rule_out(candidates, index, channel->failure);
		return false;
	}
	if (message.kind == FABRIC_WELCOME && message.welcome.version == FABRIC_VERSION) {
		*welcome = message.welcome;
		return true;
	}
	rule_out(candidates, index,
		 message.kind == FABRIC_DONE ? message.done.cause
					     : "it is not a fabric manager of this version");
	return false;
}

static struct fabric_channel *await_master(struct candidates *candidates,
					   struct fabric_welcome *welcome)
{
	uint64_t deadline = clock_now() + PATIENCE_SECONDS * SECOND;

	while (candidates->left && clock_now() < deadline) {
		wait_for(candidates->channels, candidates->endpoints.count);
		for (size_t i = 0; i < candidates->endpoints.count; i++) {
			struct fabric_channel *channel = candidates->channels[i];

			if (has_welcomed(candidates, i, welcome)) {
				candidates->channels[i] = NULL;
				return channel;
			}
		}
	}
	return NULL;
}

roi_status ask_connect(const char *managers, struct fabric_channel **channel,
		       struct fabric_welcome *welcome)
{
	struct candidates candidates = {0};
	roi_status status = fabric_resolve(managers, &candidates.endpoints);

	if (status)
		return status;
	candidates.left = candidates.endpoints.count;
	for (size_t i = 0; i < candidates.endpoints.count; i++)
		greet(&candidates, i);
	*channel = await_master(&candidates, welcome);
	for (size_t i = 0; i < candidates.endpoints.count; i++)
		if (candidates.channels[i])
			rule_out(&candidates, i, "it did not answer in time");
	return *channel
		       ? ROI_OK
		       : fail(ROI_IBMF_TIMEOUT, "no manager answers as master (%s)", candidates.causes);
}

static roi_status next_message(struct fabric_channel *channel, struct fabric_message *message)
{
	uint64_t deadline = clock_now() + PATIENCE_SECONDS * SECOND;

	while (!fabric_channel_receive(channel, message)) {
		if (!fabric_channel_flush(channel))
			return fail(ROI_CONNECTION_LOST, "lost the manager: %s", channel->failure);
		if (clock_now() >= deadline)
			return fail(ROI_IBMF_TIMEOUT, "the manager has not answered for %d s",
				    PATIENCE_SECONDS);
		wait_for(&channel, 1);
	}
	if (message->kind == FABRIC_DONE && message->done.result)
		return fail(ROI_FAILURE, "the manager refused: %s", message->done.cause);
	return ROI_OK;
}

roi_status ask_listing(struct fabric_channel *channel, enum fabric_kind request,
		       void (*take)(const struct fabric_message *record, void *user), void *user)
{
	struct fabric_message question = {.kind = (uint8_t)request, .id = REQUEST_ID + 1}, answer;

	fabric_channel_send(channel, &question);
	for (int count = 0; count < MAX_RECORDS; count++) {
		roi_status status = next_message(channel, &answer);

		if (status)
			return status;
		if (answer.id != question.id)
			continue;
		if (answer.kind != FABRIC_DONE) {
			take(&answer, user);
			continue;
		}
		if (!answer.done.next)
			return ROI_OK;
		question.query.after = answer.done.next;
		fabric_channel_send(channel, &question);
	}
	return fail(ROI_PROTOCOL_ERROR, "the manager's listing does not end");
}
