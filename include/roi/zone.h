/* Zones, which are network namespaces, and the queries of their routes and addresses.
 *
 * A connection is made in the zone that its attributes name. The calling thread never enters one.
 * A zone that is not open is ROI_NOT_FOUND, and an address that is neither IPv4 nor IPv6 ROI_INVALID.
 */
#ifndef ROI_ZONE_H
#define ROI_ZONE_H

#include <roi/status.h>
#include <sys/socket.h>

ROI_BEGIN_DECLS

/* `name` is one that `ip netns` gave, or a path such as /proc/PID/ns/net. A namespace that is open
 * already gives the same zone again. ROI_NOT_FOUND if nothing has the name, ROI_INVALID if that is no
 * network namespace, ROI_DENIED without CAP_SYS_ADMIN over it, and ROI_LIMIT when 256 are open. */
ROI_API roi_status roi_zone_open(const char *name, roi_zone *zone);

/* Call it once for each roi_zone_open(). Connections in the zone keep it open. */
ROI_API roi_status roi_zone_close(roi_zone zone);

typedef struct roi_path {
	size_t size;
	struct sockaddr_storage source, destination;
	struct sockaddr_storage gateway; /* AF_UNSPEC if the destination is on the link */
	roi_zone zone;
	uint32_t mtu; /* IP's */
	uint32_t interface_index;
	char interface[ROI_NAME_SIZE];
	/* What a queue pair needs. Only the calls of roi/fabric.h set them. */
	uint16_t pkey, pkey_index;
	roi_gid gid; /* the destination */
	uint32_t source_gid_index;
	uint32_t reserved;
} roi_path;

/* Gives the path that the zone's routes choose, or ROI_UNREACHABLE. Nothing is sent. */
ROI_API roi_status roi_path_query(roi_device *device, roi_zone zone, const struct sockaddr *destination,
				  roi_path *path);

/* Gives a path to the same destination, in the same zone, through another interface. ROI_UNREACHABLE if
 * there is none, and ROI_INVALID if `primary` came from no query. */
ROI_API roi_status roi_path_query_alternate(roi_device *device, const roi_path *primary,
					    roi_path *path);

/* Gives only the local address, with port 0, that a connection to `destination` would get.
 * ROI_UNREACHABLE if there is no route. */
ROI_API roi_status roi_route_source(roi_device *device, roi_zone zone,
				    const struct sockaddr *destination,
				    struct sockaddr_storage *source);

/* The same by the route from `from`, unless that is NULL or a wildcard, and it has the kernel seek the
 * next hop. It does not wait: while that has not answered it gives ROI_TIMEOUT, and may be called
 * again. */
ROI_API roi_status roi_route_resolve(roi_device *device, roi_zone zone, const struct sockaddr *from,
				     const struct sockaddr *destination,
				     struct sockaddr_storage *source);

/* In a filter: zone 0 and every open one. */
#define ROI_ALL_ZONES UINT32_MAX

typedef struct roi_source_filter {
	size_t size;
	roi_gid gid; /* all zeros: every address of the port */
	roi_zone zone;
	uint16_t pkey;	 /* the addresses that the policy puts in this partition; 0: all */
	uint16_t family; /* AF_INET, AF_INET6, or 0 for both */
} roi_source_filter;

enum roi_source_flags {
	ROI_IPADDR_DUPLICATE = 1, /* the list holds this address more than once */
};

typedef struct roi_source {
	struct sockaddr_storage address;
	roi_gid gid;
	roi_zone zone;
	uint32_t flags; /* enum roi_source_flags */
	uint32_t interface_index;
	uint32_t reserved[5];
	char interface[ROI_NAME_SIZE];
} roi_source;

/* Lists the local addresses that pass the filter, or returns ROI_NOT_FOUND. */
ROI_API roi_status roi_source_query(roi_device *device, const roi_source_filter *filter,
				    roi_source **sources, uint32_t *count);
ROI_API void roi_source_free(roi_source *sources);

ROI_END_DECLS

#endif
