/* Buffers that change between the post of a Send or Write and the first sign that it is done. */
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

void source_verify(struct request *request)
{
	uint32_t checksum;

	assert(records_lock_is_mine());
	list_remove(&request->use);
	if (request->queue->stopped || !take_checksum(request, &checksum) ||
	    checksum == request->checksum || is_also_sink(request))
		return;

	const char *excuse = excuse_for(request);
	struct finding *finding = ERROR("buffer-changed", {"posted", request->posted});

	if (*excuse)
		finding->grade = GRADE_WARNING;
	report(finding, "the buffer at %p of %s changed before a completion for it was polled%s",
	       (void *)request->pieces[0].memory.start, request_text(request).text, excuse);
}
