/* What the tree holds. The text is in the kernel's formats, and its values are those of the verbs. */
#include "verbs/hooks/tree.h"

#include "verbs/hooks/hook.h"

#include <endian.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

enum { MISC_MAJOR = 10, USUAL_CM_MINOR = 58 };

#define SAY(text, ...) (snprintf(text, TREE_TEXT_SIZE, __VA_ARGS__) >= 0)

static bool read_host_cm_number(dev_t *number)
{
	int fd =
		(int)syscall(SYS_openat, AT_FDCWD, "/sys/class/misc/rdma_cm/dev", O_RDONLY | O_CLOEXEC);
	char text[32] = "";
	char *rest;

	if (fd < 0)
		return false;
	bool got = read(fd, text, sizeof(text) - 1) > 0;
	close(fd);
	unsigned major = (unsigned)strtoul(text, &rest, 10);
	if (!got || *rest != ':')
		return false;
	*number = makedev(major, (unsigned)strtoul(rest + 1, NULL, 10));
	return true;
}

/* Where the kernel has rdma_cm, librdmacm learns its number by netlink and takes no other device. */
dev_t tree_cm_number(void)
{
	struct stat status;
	dev_t number;

	if (read_host_cm_number(&number))
		return number;
	if (real_fstatat(AT_FDCWD, "/dev/infiniband/rdma_cm", &status, 0) == 0)
		return status.st_rdev;
	return makedev(MISC_MAJOR, USUAL_CM_MINOR);
}

struct facts {
	struct ibv_device_attr device;
	struct ibv_port_attr port;
};

static bool gather(unsigned device, struct facts *facts)
{
	struct ibv_context *context = ibv_open_device(&face_device(device)->ibv);
	bool known = context && ibv_query_device(context, &facts->device) == 0 &&
		     ibv_query_port(context, ONLY_PORT, &facts->port) == 0;

	if (context)
		ibv_close_device(context);
	return known;
}

/* Runs of nodes. */

#define EACH(name)                                                                \
	static bool name(unsigned device __attribute__((unused)), unsigned index, \
			 char label[TREE_NAME_SIZE])

EACH(each_device)
{
	return face_device(index) &&
	       snprintf(label, TREE_NAME_SIZE, "%s", face_device(index)->attr.name) > 0;
}

EACH(each_verbs_node)
{
	return face_device(index) &&
	       snprintf(label, TREE_NAME_SIZE, "%s", face_device(index)->ibv.dev_name) > 0;
}

EACH(own_verbs_node)
{
	return index == 0 && each_verbs_node(device, device, label);
}

EACH(each_interface)
{
	return index == 0 &&
	       snprintf(label, TREE_NAME_SIZE, "%s", face_device(device)->attr.interface) > 0;
}

EACH(each_gid)
{
	return index < face_port(face_device(device)).gids &&
	       snprintf(label, TREE_NAME_SIZE, "%u", index) > 0;
}

EACH(each_pkey)
{
	return index < face_port(face_device(device)).pkeys &&
	       snprintf(label, TREE_NAME_SIZE, "%u", index) > 0;
}

/* Files. Those outside a run have no use for the index. */

#define FILE_TEXT(name)                                           \
	static bool name(unsigned device __attribute__((unused)), \
			 unsigned index __attribute__((unused)), char text[TREE_TEXT_SIZE])
#define FIXED_TEXT(name, value)          \
	FILE_TEXT(name)                  \
	{                                \
		return SAY(text, value); \
	}

FIXED_TEXT(cm_abi_text, "4")
FIXED_TEXT(verbs_abi_text, "6")
FIXED_TEXT(provider_abi_text, "1")
FIXED_TEXT(no_node_text, "-1")
FIXED_TEXT(zero_text, "0")

static bool say_groups(char text[TREE_TEXT_SIZE], const uint8_t *bytes, size_t length)
{
	for (size_t at = 0; at < length; at += 2)
		text += sprintf(text, "%s%02x%02x", at ? ":" : "", bytes[at], bytes[at + 1]);
	return true;
}

FILE_TEXT(name_text)
{
	return SAY(text, "%s", face_device(device)->attr.name);
}

FILE_TEXT(interface_text)
{
	return SAY(text, "%s", face_device(device)->attr.interface);
}

FILE_TEXT(node_type_text)
{
	return face_is_iwarp() ? SAY(text, "%d: RNIC", IBV_NODE_RNIC)
			       : SAY(text, "%d: CA", IBV_NODE_CA);
}

FILE_TEXT(guid_text)
{
	uint64_t guid = htobe64(face_device(device)->attr.guid);

	return say_groups(text, (const uint8_t *)&guid, sizeof(guid));
}

FILE_TEXT(firmware_text)
{
	struct facts facts;

	return gather(device, &facts) && SAY(text, "%s", facts.device.fw_ver);
}

FILE_TEXT(state_text)
{
	return face_port(face_device(device)).active ? SAY(text, "%d: ACTIVE", IBV_PORT_ACTIVE)
						     : SAY(text, "%d: DOWN", IBV_PORT_DOWN);
}

FILE_TEXT(link_layer_text)
{
	return SAY(text, "%s", face_has_lids() ? "InfiniBand" : "Ethernet");
}

FILE_TEXT(lid_text)
{
	return SAY(text, "0x%x", face_port(face_device(device)).lid);
}

FILE_TEXT(sm_lid_text)
{
	return SAY(text, "0x%x", face_port(face_device(device)).sm_lid);
}

FILE_TEXT(physical_state_text)
{
	return SAY(text, "%s", face_port(face_device(device)).active ? "5: LinkUp" : "3: Disabled");
}

FILE_TEXT(capabilities_text)
{
	struct facts facts;

	return gather(device, &facts) && SAY(text, "0x%08x", facts.port.port_cap_flags);
}

FILE_TEXT(rate_text)
{
	/* By the position of the bit in active_width and active_speed. */
	static const unsigned lanes[] = {1, 4, 8, 12, 2};
	static const struct {
		unsigned tenths;
		const char *name;
	} speeds[] = {{25, "SDR"},  {50, "DDR"},  {100, "QDR"}, {100, "FDR10"},
		      {140, "FDR"}, {250, "EDR"}, {500, "HDR"}, {1000, "NDR"}};
	struct facts facts;

	if (!gather(device, &facts))
		return false;
	unsigned width = (unsigned)ffs(facts.port.active_width) - 1;
	unsigned speed = (unsigned)ffs(facts.port.active_speed) - 1;
	if (width >= COUNT_OF(lanes) || speed >= COUNT_OF(speeds))
		return false;
	unsigned tenths = lanes[width] * speeds[speed].tenths;
	return SAY(text, "%u%s Gb/sec (%uX %s)", tenths / 10, tenths % 10 ? ".5" : "", lanes[width],
		   speeds[speed].name);
}

static bool query_gid(unsigned device, unsigned index, roi_gid_entry *entry)
{
	*entry = ROI_STRUCT(roi_gid_entry);
	return roi_gid_query(face_device(device)->handle, index, entry) == ROI_OK;
}

FILE_TEXT(gid_text)
{
	roi_gid_entry entry;

	if (!query_gid(device, index, &entry))
		entry.gid = (roi_gid){0};
	return say_groups(text, entry.gid.raw, sizeof(entry.gid.raw));
}

FILE_TEXT(gid_type_text)
{
	roi_gid_entry entry;

	return query_gid(device, index, &entry) &&
	       SAY(text, "%s", face_is_iwarp() || face_has_lids() ? "IB/RoCE v1" : "RoCE v2");
}

FILE_TEXT(gid_interface_text)
{
	roi_gid_entry entry;

	return query_gid(device, index, &entry) && SAY(text, "%s", entry.interface);
}

FILE_TEXT(pkey_text)
{
	uint16_t pkey;

	return roi_pkey_query(face_device(device)->handle, index, &pkey) == ROI_OK &&
	       SAY(text, "0x%04x", pkey);
}

/* clang-format off */
#define CHILDREN(...) (const struct node[]){__VA_ARGS__, {0}}
#define FOLDER(label, ...) {.name = (label), .children = CHILDREN(__VA_ARGS__)}
#define TEXT(label, function) {.name = (label), .kind = NODE_FILE, .text = (function)}
#define TEXTS(each, function) {.entry = (each), .kind = NODE_FILE, .text = (function)}

static const struct node port_nodes[] = {
	TEXT("cap_mask", capabilities_text),
	FOLDER("gid_attrs",
	       FOLDER("ndevs", TEXTS(each_gid, gid_interface_text)),
	       FOLDER("types", TEXTS(each_gid, gid_type_text))),
	FOLDER("gids", TEXTS(each_gid, gid_text)),
	TEXT("lid", lid_text),
	TEXT("lid_mask_count", zero_text),
	TEXT("link_layer", link_layer_text),
	TEXT("phys_state", physical_state_text),
	FOLDER("pkeys", TEXTS(each_pkey, pkey_text)),
	TEXT("rate", rate_text),
	TEXT("sm_lid", sm_lid_text),
	TEXT("sm_sl", zero_text),
	TEXT("state", state_text),
	{0},
};

static const struct node device_nodes[] = {
	FOLDER("device",
	       FOLDER("infiniband_verbs", {.entry = own_verbs_node}),
	       FOLDER("net", {.entry = each_interface}),
	       TEXT("numa_node", no_node_text)),
	TEXT("fw_ver", firmware_text),
	TEXT("node_desc", name_text),
	TEXT("node_guid", guid_text),
	TEXT("node_type", node_type_text),
	TEXT("parent", interface_text),
	FOLDER("ports", {.name = "1", .children = port_nodes}),
	TEXT("sys_image_guid", guid_text),
	{0},
};

const struct node tree_roots[] = {
	FOLDER("/dev/infiniband",
	       {.name = "rdma_cm", .kind = NODE_CM_DEVICE},
	       {.entry = each_verbs_node, .per_device = true, .kind = NODE_VERBS_DEVICE}),
	FOLDER("/sys/class/infiniband",
	       {.entry = each_device, .per_device = true, .children = device_nodes}),
	FOLDER("/sys/class/infiniband_verbs",
	       TEXT("abi_version", verbs_abi_text),
	       {.entry = each_verbs_node, .per_device = true,
		.children = CHILDREN(TEXT("abi_version", provider_abi_text), TEXT("ibdev", name_text))}),
	FOLDER("/sys/class/misc/rdma_cm", TEXT("abi_version", cm_abi_text)),
	{0},
};
/* clang-format on */
