/* fork() for tests. gcc's sanitizers leave their allocator locked in the child if
 * another thread was in it, as roi's may be for a moment after a verb. */
#pragma once

#include <dirent.h>
#include <stdio.h>
#include <unistd.h>

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
static inline int running_threads(void)
{
	DIR *threads = opendir("/proc/self/task");
	int count = 0;

	for (struct dirent *entry; threads && (entry = readdir(threads));) {
		char path[300], state = 0;

		snprintf(path, sizeof(path), "/proc/self/task/%s/stat", entry->d_name);

		FILE *file = entry->d_name[0] == '.' ? NULL : fopen(path, "re");

		if (!file)
			continue;
		count += fscanf(file, "%*d (%*[^)]) %c", &state) == 1 && state == 'R';
		fclose(file);
	}
	if (threads)
		closedir(threads);
	return count;
}
#endif

static inline pid_t fork_when_quiet(void)
{
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
	for (int looks = 0, quiet = 0; looks < 500 && quiet < 3; looks++, usleep(500))
		quiet = running_threads() > 1 ? 0 : quiet + 1;
#endif
	return fork();
}
