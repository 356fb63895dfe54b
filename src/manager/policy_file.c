#include "manager/policy_file.h"

#include "manager/policy.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

/* Reads one byte more than a policy may have, for the parser to refuse. Returns 0 or an errno. */
static int read_text(const char *path, struct text *text)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);

	if (fd < 0)
		return errno;

	struct text found = {malloc(POLICY_MAX_SIZE + 1), 0};
	ssize_t got = -1;

	while (found.bytes &&
	       (got = pread(fd, found.bytes + found.length, POLICY_MAX_SIZE + 1 - found.length,
			    (off_t)found.length)) > 0)
		found.length += (size_t)got;

	int error = got < 0 ? errno : 0;

	close(fd);
	if (error)
		free(found.bytes);
	else
		*text = found;
	return error;
}

void policy_file_read(struct policy_file *file)
{
	struct text text = {0};

	file->error = read_text(file->path, &text);
	file->unsettled = false;
	text_move(&file->text, &text);
}

bool policy_file_poll(struct policy_file *file)
{
	struct text text = {0};
	int error = read_text(file->path, &text);
	bool differs = !text_equals(&text, &file->text);
	bool settled = differs && file->unsettled && text_equals(&text, &file->glimpse);

	/* Clients that have taken every descriptor are not the file's fault. */
	if (error == EMFILE)
		return false;
	file->unsettled = differs && !settled;
	if (settled)
		file->error = error;
	text_move(settled ? &file->text : &file->glimpse, &text);
	return settled;
}

void policy_file_close(struct policy_file *file)
{
	free(file->text.bytes);
	free(file->glimpse.bytes);
}
