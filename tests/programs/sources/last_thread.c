/* The main thread leaves first. `last_thread early` opens the device before that, and `late` after. */
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pthread_t main_thread;

static void use_the_device(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct ibv_context *context = list ? ibv_open_device(list[0]) : NULL;

	if (!context || ibv_close_device(context))
		exit(1);
	ibv_free_device_list(list);
}

static void *outlive_main(void *unused)
{
	pthread_join(main_thread, NULL);
	use_the_device();
	/* Long enough for an exit that comes too soon to show. */
	usleep(200000);
	printf("finished\n");
	return unused;
}

int main(int count, char **arguments)
{
	pthread_t thread;

	if (count > 1 && !strcmp(arguments[1], "early"))
		use_the_device();
	main_thread = pthread_self();
	pthread_create(&thread, NULL, outlive_main, NULL);
	pthread_exit(NULL);
}
