#include "base/nics.h"

#include "base/error.h"

#include <string.h>

#define SPACES " \t\r\n"

/* A name is also a file's, and a word in other programs' lists, such as UCX's "mlx5_0:1". */
size_t nic_name_length(const char *text)
{
	return strspn(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.");
}

static const char *skip_spaces(const char *at)
{
	return at + strspn(at, SPACES);
}

/* Reads one device, and moves `*at` to the comma or the end that follows it. */
static roi_status take(const char **at, struct nic_spec *spec)
{
	const char *item = skip_spaces(*at);
	size_t length = nic_name_length(item);
	int shown = (int)MIN(strcspn(item, ","), (size_t)ROI_NAME_SIZE);

	*spec = (struct nic_spec){0};
	*at = skip_spaces(item + length);
	if (!length || length >= sizeof spec->name || *item == '.' || !strchr("=,", **at))
		return fail(ROI_BAD_SETTING,
			    "in \"%.*s\", the name must be 1 to %d letters, digits, _, - or ., "
			    "with no dot first",
			    shown, item, ROI_NAME_SIZE - 1);
	memcpy(spec->name, item, length);
	if (**at != '=')
		return ROI_OK;

	const char *interface = skip_spaces(*at + 1);

	length = strcspn(interface, ",=/:" SPACES);
	*at = skip_spaces(interface + length);
	if (!length || length >= sizeof spec->interface || !strchr(",", **at))
		return fail(ROI_BAD_SETTING,
			    "in \"%.*s\", \"=\" must be followed by one interface's name, of up to %d "
			    "bytes",
			    shown, item, IF_NAMESIZE - 1);
	memcpy(spec->interface, interface, length);
	return ROI_OK;
}

bool nics_at(const char *text, unsigned index, struct nic_spec *spec)
{
	while (take(&text, spec) == ROI_OK) {
		if (!index--)
			return true;
		if (!*text++)
			break;
	}
	return false;
}

int nics_find(const char *text, const char *name, size_t length)
{
	struct nic_spec spec;

	for (unsigned index = 0; nics_at(text, index, &spec); index++)
		if (strlen(spec.name) == length && !memcmp(spec.name, name, length))
			return (int)index;
	return -1;
}

roi_status nics_check(const char *text)
{
	const char *at = text;
	struct nic_spec spec;

	for (int index = 0; index < MAX_NICS; index++) {
		roi_status status = take(&at, &spec);

		if (status)
			return status;
		if (nics_find(text, spec.name, strlen(spec.name)) != index)
			return fail(ROI_BAD_SETTING, "it names %s twice", spec.name);
		if (!*at++)
			return ROI_OK;
	}
	return fail(ROI_BAD_SETTING, "it has more than %d devices", MAX_NICS);
}
