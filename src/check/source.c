/* Buffers that change between the post of a Send or Write and its sending, or the first sign that it is
 * done. */
#include "check/records.h"
#include "wire/crc32c.h"

#include <sys/uio.h>
#include <unistd.h>

/* The kernel does the reading, since the memory may have gone in a way that no hook sees. */
static bool add_to_checksum(struct range memory, uint32_t *checksum)
{
	static uint8_t copy[1 << 16];

	for (uint64_t done = 0; done < memory.length; done += sizeof(copy)) {
		size_t length = MIN(memory.length - done, sizeof(copy));
		struct iovec to = {copy, length}, from = {(void *)(memory.start + done), length};

		if (process_vm_readv(gettid(), &to, 1, &from, 1, 0) != (ssize_t)length)
			return false;
		*checksum = crc32c_add(*checksum, copy, length);
	}
	return true;
}

static bool take_checksum(const struct request *request, uint32_t *checksum)
{
	*checksum = CRC32C_START;
	for (uint32_t i = 0; i < request->count; i++)
		if (!add_to_checksum(request->pieces[i].memory, checksum))
			return false;
	return true;
}

void source_watch(struct request *request)
{
	if (request->count && take_checksum(request, &request->checksum))
		list_append(&records.sources, &request->use);
}

/* Programs send from the buffer in which they receive the answer. */
static bool is_also_sink(const struct request *request)
{
	for (uint32_t i = 0; i < request->count; i++)
		if (request_touching(&records.sinks, request->pieces[i].memory))
			return true;
	return false;
}

/* Why a correct program may have changed it, or "". */
static const char *excuse_for(const struct request *request)
{
	if (!request->signalled)
		return "; that is safe only if the peer was known to have the data";
	if (records.peer_writable_regions)
		return "; that is safe only if a Write from the peer had answered it";
	return "";
}

/* Since it was last asked. */
static bool has_changed(struct request *request)
{
	uint32_t before = request->checksum, now;

	if (request->queue->stopped || !take_checksum(request, &now))
		return false;
	request->checksum = now;
	return now != before;
}

/* A receive or Read that has completed leaves no record but the mark on its region. */
static bool may_have_been_sink(const struct request *request)
{
	for (uint32_t i = 0; i < request->count; i++) {
		const struct region *region =
			region_find(request->queue->driver, request->pieces[i].key);

		if (!region || region->was_sink)
			return true;
	}
	return false;
}

/* The peer cannot have answered what it has not got, so this has no excuse. */
void source_sending(roi_qp *handle, uint64_t message, uint64_t id)
{
	records_lock();

	struct request *request = request_at_message(RECORD(handle), message);
	bool is_watched =
		request && request->id == id && !request->is_being_posted &&
		(request->was_verified ? !may_have_been_sink(request) : list_is_linked(&request->use));

	if (is_watched && has_changed(request) && !is_also_sink(request)) {
		list_remove(&request->use);
		request->was_verified = false;
		report(ERROR("buffer-changed", {"posted", request->posted}),
		       "the buffer at %p of %s changed between the post and its sending, so the peer "
		       "gets the changed bytes",
		       (void *)request->pieces[0].memory.start, request_text(request).text);
	}
	records_unlock();
}

void source_verify(struct request *request)
{
	assert(records_lock_is_mine());
	list_remove(&request->use);
	request->was_verified = true;
	if (!has_changed(request) || is_also_sink(request))
		return;

	const char *excuse = excuse_for(request);
	struct finding *finding = ERROR("buffer-changed", {"posted", request->posted});

	if (*excuse)
		finding->grade = GRADE_WARNING;
	report(finding, "the buffer at %p of %s changed before a completion for it was polled%s",
	       (void *)request->pieces[0].memory.start, request_text(request).text, excuse);
}
