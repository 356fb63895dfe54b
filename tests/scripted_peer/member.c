/* A program on the fabric that does nothing about losing its manager.
 *
 *	member offer NAME	registers a service once, and waits
 *	member seek NAME	keeps looking it up, and prints notices and each master that finds it */
#include <err.h>
#include <inttypes.h>
#include <roi/roi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { PAUSE_MS = 20, LOOK_UP_MS = 500 };

static void check(roi_status status)
{
	if (status)
		errx(1, "%s", roi_last_error());
}

static void offer(roi_device *device, const char *name)
{
	roi_service service = ROI_STRUCT(roi_service, .port = 1);

	snprintf(service.name, sizeof service.name, "%s", name);
	check(roi_service_register(device, &service, ROI_FOREVER));
	puts("offered");
	pause();
}

static uint64_t master_of(roi_device *device)
{
	roi_fabric_attr attr = {.size = sizeof attr};

	check(roi_fabric_query(device, &attr));
	return attr.master;
}

static void seek(roi_device *device, const char *name)
{
	check(roi_notice_subscribe(device, ROI_NOTICE_NODE_CAME, ROI_FOREVER));
	for (uint64_t last = 0;; usleep(PAUSE_MS * 1000)) {
		roi_service service = {.size = sizeof service};
		roi_notice notice = {.size = sizeof notice};
		uint64_t master = master_of(device);
		roi_status status = roi_service_query(device, name, LOOK_UP_MS, &service);

		if (status == ROI_NOT_FOUND)
			puts("not found");
		if (status == ROI_OK && master != last)
			printf("found by %" PRIu64 "\n", last = master);
		while (roi_notice_get(device, 0, &notice) == ROI_OK)
			printf("node %" PRIu64 " came\n", notice.node);
	}
}

int main(int count, char **arguments)
{
	roi_client *client;
	roi_device *device;

	if (count != 3)
		errx(2, "usage: member offer|seek NAME");
	setlinebuf(stdout);
	check(roi_attach(&ROI_CLIENT(.name = "member"), &client));
	check(roi_device_open(client, NULL, &device));
	(strcmp(arguments[1], "offer") ? seek : offer)(device, arguments[2]);
	return 0;
}
