#include "stream/stream.h"

#include "base/fd.h"
#include "stream/tcp.h"

#include <string.h>

roi_status stream_dial(const struct stream_route *route, struct stream **stream)
{
	return tcp_dial(route, stream);
}

struct stream *stream_accept(int listener)
{
	return tcp_accept(listener);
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
