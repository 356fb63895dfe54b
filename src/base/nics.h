/* The language of the nics setting: devices with commas between, each NAME or NAME=INTERFACE. */
#pragma once

#include <net/if.h>
#include <roi/status.h>

enum { MAX_NICS = 32 };

struct nic_spec {
	char name[ROI_NAME_SIZE];
	char interface[IF_NAMESIZE]; /* "" if it shares them all */
};

/* ROI_BAD_SETTING with a message (base/error.h). */
roi_status nics_check(const char *text);

/* Of a text that has passed: the device at `index`, or false past the last. */
bool nics_at(const char *text, unsigned index, struct nic_spec *spec);

/* The index of the device whose name is these bytes, or -1. */
int nics_find(const char *text, const char *name, size_t length);

/* How many bytes at `text` could be a device's name. */
size_t nic_name_length(const char *text);
