#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <string.h>

enum { MESSAGE_SIZE = 2 * CAUSE_SIZE };

static _Thread_local char message[MESSAGE_SIZE];

/* It formats aside, since an argument may be the old message. */
__attribute__((format(printf, 1, 0))) static void set_message(const char *format, va_list arguments,
							      const char *reason)
{
	char text[MESSAGE_SIZE];
	int saved = errno;

	stack_vformat(text, sizeof text, format, arguments);

	size_t length = strlen(text);

	if (reason)
		stack_format(text + length, sizeof text - length, ": %s", reason);
	memcpy(message, text, strlen(text) + 1);
	errno = saved;
}

roi_status fail(roi_status status, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	set_message(format, arguments, NULL);
	va_end(arguments);
	return status;
}

roi_status fail_errno(int error, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	set_message(format, arguments, strerror(error));
	va_end(arguments);
	return status_from_errno(error);
}

roi_status status_from_errno(int error)
{
	switch (error) {
	case ENOMEM:
	case ENOBUFS:
	case EMFILE:
	case ENFILE:
	case ENOSPC:
	case EAGAIN:
		return ROI_NO_RESOURCES;
	case EINVAL:
	case EBADF:
		return ROI_INVALID;
	case EPERM:
	case EACCES:
		return ROI_DENIED;
	case EFAULT:
		return ROI_BAD_ADDRESS;
	case ENOENT:
	case ENODEV:
		return ROI_NOT_FOUND;
	case EINTR:
		return ROI_INTERRUPTED;
	case EADDRINUSE:
		return ROI_ADDRESS_IN_USE;
	case EADDRNOTAVAIL:
		return ROI_ADDRESS_NOT_LOCAL;
	case ENETUNREACH:
	case EHOSTUNREACH:
	case ENETDOWN:
	case EHOSTDOWN:
	case ETIMEDOUT:
		return ROI_UNREACHABLE;
	case ECONNREFUSED:
		return ROI_REFUSED;
	case ECONNRESET:
	case ECONNABORTED:
	case EPIPE:
		return ROI_CONNECTION_LOST;
	case EAFNOSUPPORT:
	case EPROTONOSUPPORT:
	case EOPNOTSUPP:
	case ENOSYS:
		return ROI_NOT_SUPPORTED;
	default:
		return ROI_FAILURE;
	}
}

const char *error_message(void)
{
	return message;
}
