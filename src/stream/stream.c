#include "stream/stream.h"

#include "base/fd.h"
#include "base/settings.h"
#include "stream/tcp.h"
#include "stream/tls.h"

#include <errno.h>
#include <string.h>

roi_status stream_dial(const struct stream_route *route, struct stream **stream)
{
	roi_status status = tls_start();

	if (status || (status = tcp_dial(route, stream)) || !settings_want_tls())
		return status;
	*stream = tls_wrap(*stream, true);
	return *stream ? ROI_OK : fail(ROI_NO_RESOURCES, "out of memory for a connection");
}

struct stream *stream_accept(int listener)
{
	struct stream *stream = tcp_accept(listener);

	if (!stream || !settings_want_tls())
		return stream;
	if (tls_start() == ROI_OK)
		return tls_wrap(stream, false);
	stream->ops->close(stream, true);
	errno = EACCES;
	return NULL;
}

const char *stream_failure_text(const struct stream *stream)
{
	const char *text = stream->reason ? stream->reason : strerrordesc_np(stream->error);

	return text ? text : "unknown error";
}

void stream_close_fd(struct stream *stream)
{
	struct actor *watcher = stream->watcher ? *stream->watcher : NULL;

	if (watcher && watcher->fd == stream->fd)
		actor_watch(watcher, -1, 0);
	fd_close(stream->fd);
	stream->fd = -1;
}
