/* What the tree holds. The layout and the text are the kernel's, and the values those of the verbs. */
#include "verbs/hooks/tree.h"

#include <endian.h>
#include <fcntl.h>
#include <inttypes.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysmacros.h>

/* Where an adapter has its PCI function, each device has a directory here, under /sys. */
#define PARENTS "/devices/virtual/roi"
/* Programs tell adapters apart by a parent that is named as on PCI. It has no domain, since a whole
 * address would be looked up on the bus, and programs crash when it is not there. */
#define SLOT "ff:%02x.0"

#define SAY(text, ...) (snprintf(text, TREE_TEXT_SIZE, __VA_ARGS__) >= 0)
#define LABEL(...) (snprintf(label, TREE_NAME_SIZE, __VA_ARGS__) >= 0)

enum { VERBS_MAJOR = 231, VERBS_MINOR = 192, MISC_MAJOR = 10, CM_MINOR = 58 };

#define PCI_BUS "/sys/bus/pci"

bool tree_may_hold(const char *path)
{
	return (!strncmp(path, "/sys/", strlen("/sys/")) || !strncmp(path, "/dev/", strlen("/dev/"))) &&
	       (strstr(path, "/infiniband") || strstr(path, "/rdma_cm") || strstr(path, PARENTS) ||
		!strcmp(path, PCI_BUS) || !strcmp(path, PCI_BUS "/devices"));
}

dev_t tree_number(const struct place *device_node)
{
	return device_node->node->kind == NODE_CM_DEVICE
		       ? makedev(MISC_MAJOR, CM_MINOR)
		       : makedev(VERBS_MAJOR, VERBS_MINOR + device_node->device);
}

/* Runs of nodes. */

#define EACH(name)                                                                \
	static bool name(unsigned device __attribute__((unused)), unsigned index, \
			 char label[TREE_NAME_SIZE])

EACH(each_device)
{
	return face_device(index) && LABEL("%s", face_device(index)->attr.name);
}

/* A host with an adapter has one, and libpci ends a program that finds none, as under gVisor. */
EACH(absent_pci_bus)
{
	return !index && real_fstatat(AT_FDCWD, PCI_BUS, &(struct stat){0}, 0) != 0 &&
	       LABEL("%s", "pci");
}

EACH(each_parent)
{
	return face_device(index) && LABEL(SLOT, index);
}

EACH(each_verbs_node)
{
	return face_device(index) && LABEL("%s", face_device(index)->ibv.dev_name);
}

EACH(each_interface)
{
	return face_device(index) && LABEL("%s", face_device(index)->attr.interface);
}

EACH(each_device_on_interface)
{
	if (!each_device(device, index, label))
		return false;
	if (strcmp(face_device(index)->attr.interface, face_device(device)->attr.interface) != 0)
		*label = '\0';
	return true;
}

EACH(own_device)
{
	return index == 0 && each_device(device, device, label);
}

EACH(own_verbs_node)
{
	return index == 0 && each_verbs_node(device, device, label);
}

EACH(own_interface)
{
	return index == 0 && each_interface(device, device, label);
}

EACH(each_gid)
{
	return index < face_port(face_device(device)).gids && LABEL("%u", index);
}

EACH(each_pkey)
{
	return index < face_port(face_device(device)).pkeys && LABEL("%u", index);
}

EACH(each_total)
{
	return index < TOTALS && LABEL("%s", total_name(index));
}

/* Files and links. Those outside a run have no use for the index. */

#define FILE_TEXT(name)                                                               \
	static bool name(struct facts *facts, unsigned index __attribute__((unused)), \
			 char text[TREE_TEXT_SIZE])
#define FORMATTED(name, ...)                   \
	FILE_TEXT(name)                        \
	{                                      \
		return SAY(text, __VA_ARGS__); \
	}
#define OWN_NAME facts->device->attr.name
#define TOTAL(name) facts_usage(facts)->totals.of[name]

/* clang-format off */
FORMATTED(class_link, "../.." PARENTS "/" SLOT "/infiniband/%s", facts->index, OWN_NAME)
FORMATTED(verbs_class_link, "../.." PARENTS "/" SLOT "/infiniband_verbs/%s", facts->index, facts->device->ibv.dev_name)
FORMATTED(parent_link, "../../../" SLOT, facts->index)
/* These two cross between the host's files and ours, at a depth that only the host knows. */
FORMATTED(interface_link, "/sys/class/net/%s", facts->device->attr.interface)
FORMATTED(link_from_interface, "/sys" PARENTS "/" SLOT "/infiniband/%s", facts->index, OWN_NAME)

FORMATTED(name_text, "%s", OWN_NAME)
FORMATTED(interface_text, "%s", facts->device->attr.interface)
FORMATTED(vendor_text, "0x%04x", facts->attr.vendor_id)
FORMATTED(part_text, "0x%04x", facts->attr.vendor_part_id)
FORMATTED(revision_text, "0x%x", facts->attr.hw_ver)
FORMATTED(firmware_text, "%s", facts->attr.fw_ver)
FORMATTED(node_type_text, "%d: %s", facts->device->ibv.node_type, face_is_iwarp() ? "RNIC" : "CA")
FORMATTED(verbs_number_text, "%d:%u", VERBS_MAJOR, VERBS_MINOR + facts->index)

FORMATTED(capabilities_text, "0x%08x", facts->port.port_cap_flags)
FORMATTED(lid_text, "0x%x", facts->port.lid)
FORMATTED(lmc_text, "%u", facts->port.lmc)
FORMATTED(sm_lid_text, "0x%x", facts->port.sm_lid)
FORMATTED(sm_sl_text, "%u", facts->port.sm_sl)
FORMATTED(link_layer_text, "%s", facts_is_infiniband(facts) ? "InfiniBand" : "Ethernet")
FORMATTED(state_text, "%d: %s", facts->port.state, facts->port.state == IBV_PORT_ACTIVE ? "ACTIVE" : "DOWN")
FORMATTED(physical_state_text, "%d: %s", facts->port.phys_state,
	  facts->port.state == IBV_PORT_ACTIVE ? "LinkUp" : "Disabled")

/* InfiniBand counts data in words of four bytes. */
FORMATTED(words_sent_text, "%" PRIu64, TOTAL(TOTAL_BYTES_SENT) / 4)
FORMATTED(words_received_text, "%" PRIu64, TOTAL(TOTAL_BYTES_RECEIVED) / 4)
FORMATTED(packets_sent_text, "%" PRIu64, TOTAL(TOTAL_MESSAGES_SENT))
FORMATTED(packets_received_text, "%" PRIu64, TOTAL(TOTAL_MESSAGES_RECEIVED))
FORMATTED(total_text, "%" PRIu64, TOTAL(index))
/* clang-format on */

static bool say_groups(char text[TREE_TEXT_SIZE], const uint8_t *bytes, size_t length)
{
	for (size_t at = 0; at < length; at += 2)
		text += sprintf(text, "%s%02x%02x", at ? ":" : "", bytes[at], bytes[at + 1]);
	return true;
}

FILE_TEXT(guid_text)
{
	return say_groups(text, (const uint8_t *)&facts->attr.node_guid, sizeof(uint64_t));
}

FILE_TEXT(image_guid_text)
{
	return say_groups(text, (const uint8_t *)&facts->attr.sys_image_guid, sizeof(uint64_t));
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
	unsigned width = (unsigned)ffs(facts->port.active_width) - 1;
	unsigned speed = (unsigned)ffs(facts->port.active_speed) - 1;
	if (width >= COUNT_OF(lanes) || speed >= COUNT_OF(speeds))
		return false;
	unsigned tenths = lanes[width] * speeds[speed].tenths;
	return SAY(text, "%u%s Gb/sec (%uX %s)", tenths / 10, tenths % 10 ? ".5" : "", lanes[width],
		   speeds[speed].name);
}

static bool query_gid(const struct facts *facts, unsigned index, struct ibv_gid_entry *entry)
{
	return !ibv_query_gid_ex(facts->context, ONLY_PORT, index, entry, 0);
}

FILE_TEXT(gid_text)
{
	struct ibv_gid_entry entry;

	return query_gid(facts, index, &entry) && say_groups(text, entry.gid.raw, sizeof(entry.gid));
}

FILE_TEXT(gid_type_text)
{
	struct ibv_gid_entry entry;

	return query_gid(facts, index, &entry) &&
	       SAY(text, "%s", entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2" : "IB/RoCE v1");
}

FILE_TEXT(gid_interface_text)
{
	struct ibv_gid_entry entry;

	return query_gid(facts, index, &entry) && if_indextoname(entry.ndev_ifindex, text);
}

FILE_TEXT(pkey_text)
{
	__be16 pkey;

	return !ibv_query_pkey(facts->context, ONLY_PORT, (int)index, &pkey) &&
	       SAY(text, "0x%04x", be16toh(pkey));
}

/* clang-format off */
#define CHILDREN(...) .children = (const struct node[]){__VA_ARGS__, {0}}
#define PASSAGE(label, ...) {.name = (label), .kind = NODE_PASSAGE, CHILDREN(__VA_ARGS__)}
#define FOLDER(label, ...) {.name = (label), CHILDREN(__VA_ARGS__)}
#define FIXED(label, value) {.name = (label), .kind = NODE_FILE, .fixed = (value)}
#define TEXT(label, function) {.name = (label), .kind = NODE_FILE, .text = (function)}
#define TEXTS(each, function) {.entry = (each), .kind = NODE_FILE, .text = (function)}
#define LINK(label, function) {.name = (label), .kind = NODE_LINK, .text = (function)}
#define DEVICE_LINKS(each, function) {.entry = (each), .per_device = true, .kind = NODE_LINK, .text = (function)}

static const struct node counter_nodes[] = {
	TEXT("port_rcv_data", words_received_text),
	TEXT("port_rcv_packets", packets_received_text),
	TEXT("port_xmit_data", words_sent_text),
	TEXT("port_xmit_packets", packets_sent_text),
	/* Health checks read these. The faults that they count cannot happen over a reliable stream. */
	FIXED("VL15_dropped", "0"),
	FIXED("excessive_buffer_overrun_errors", "0"),
	FIXED("link_error_recovery", "0"),
	FIXED("local_link_integrity_errors", "0"),
	FIXED("port_rcv_errors", "0"),
	FIXED("port_rcv_remote_physical_errors", "0"),
	FIXED("port_rcv_switch_relay_errors", "0"),
	FIXED("port_xmit_discards", "0"),
	FIXED("symbol_error", "0"),
	{0},
};

static const struct node port_nodes[] = {
	TEXT("cap_mask", capabilities_text),
	{.name = "counters", .children = counter_nodes},
	FOLDER("gid_attrs",
	       FOLDER("ndevs", TEXTS(each_gid, gid_interface_text)),
	       FOLDER("types", TEXTS(each_gid, gid_type_text))),
	FOLDER("gids", {.entry = each_gid, .kind = NODE_FILE, .text = gid_text,
			.fixed = "0000:0000:0000:0000:0000:0000:0000:0000"}),
	FOLDER("hw_counters", TEXTS(each_total, total_text)),
	TEXT("lid", lid_text),
	TEXT("lid_mask_count", lmc_text),
	TEXT("link_layer", link_layer_text),
	TEXT("phys_state", physical_state_text),
	FOLDER("pkeys", TEXTS(each_pkey, pkey_text)),
	TEXT("rate", rate_text),
	TEXT("sm_lid", sm_lid_text),
	TEXT("sm_sl", sm_sl_text),
	TEXT("state", state_text),
	{0},
};

static const struct node device_nodes[] = {
	FIXED("board_id", "roi"),
	LINK("device", parent_link),
	TEXT("fw_ver", firmware_text),
	FIXED("hca_type", "roi"),
	TEXT("hw_rev", revision_text),
	TEXT("node_desc", name_text),
	TEXT("node_guid", guid_text),
	TEXT("node_type", node_type_text),
	TEXT("parent", interface_text),
	FOLDER("ports", {.name = "1", .children = port_nodes}),
	TEXT("sys_image_guid", image_guid_text),
	{0},
};

static const struct node parent_nodes[] = {
	TEXT("device", part_text),
	FOLDER("infiniband", {.entry = own_device, .children = device_nodes}),
	FOLDER("infiniband_verbs",
	       {.entry = own_verbs_node,
		CHILDREN(FIXED("abi_version", "1"), TEXT("dev", verbs_number_text),
			 LINK("device", parent_link), TEXT("ibdev", name_text))}),
	FOLDER("net", {.entry = own_interface, .kind = NODE_LINK, .text = interface_link}),
	FIXED("numa_node", "-1"),
	TEXT("vendor", vendor_text),
	{0},
};

static const struct node class_nodes[] = {
	FOLDER("infiniband", DEVICE_LINKS(each_device, class_link)),
	FOLDER("infiniband_verbs", FIXED("abi_version", "6"), DEVICE_LINKS(each_verbs_node, verbs_class_link)),
	PASSAGE("misc", FOLDER("rdma_cm", FIXED("abi_version", "4"))),
	PASSAGE("net",
		{.entry = each_interface, .per_device = true, .kind = NODE_PASSAGE,
		 CHILDREN(PASSAGE("device",
				  FOLDER("infiniband", DEVICE_LINKS(each_device_on_interface, link_from_interface))))}),
	{0},
};

const struct node tree_root = PASSAGE("",
	PASSAGE("dev",
		FOLDER("infiniband",
		       {.name = "rdma_cm", .kind = NODE_CM_DEVICE},
		       {.entry = each_verbs_node, .per_device = true, .kind = NODE_VERBS_DEVICE})),
	PASSAGE("sys",
		PASSAGE("bus", {.entry = absent_pci_bus, CHILDREN({.name = "devices", CHILDREN({0})})}),
		{.name = "class", .kind = NODE_PASSAGE, .children = class_nodes},
		PASSAGE("devices",
			PASSAGE("virtual",
				FOLDER("roi", {.entry = each_parent, .per_device = true, .children = parent_nodes})))));
/* clang-format on */
