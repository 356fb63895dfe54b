/* Giving all of sysfs to `roi cluster`, which makes real files of it. */
#include "base/cluster.h"
#include "verbs/hooks/tree.h"

#include <string.h>

struct tour {
	file_visitor *visit;
	void *context;
	struct facts facts[MAX_NICS];
};

static void visit_below(struct tour *tour, const struct place *directory)
{
	char text[TREE_TEXT_SIZE];
	struct place place;

	for (unsigned position = 0; tree_child(directory, position, &place); position++) {
		const struct node *node = place.node;

		if (!strcmp(place.path, "/dev"))
			continue;
		if (node->kind == NODE_DIRECTORY)
			tour->visit(place.path, S_IFDIR, "", tour->context);
		else if (node->text ? node->text(&tour->facts[place.device], place.index, text)
				    : !!node->fixed)
			tour->visit(place.path, node->kind == NODE_LINK ? S_IFLNK : S_IFREG,
				    node->text ? text : node->fixed, tour->context);
		visit_below(tour, &place);
	}
}

EXPORT sysfs_tour visit_sysfs __asm__(SYSFS_TOUR_NAME);

bool visit_sysfs(file_visitor *visit, void *context)
{
	struct tour tour = {.visit = visit, .context = context};
	unsigned count = 0;

	while (facts_gather(count, &tour.facts[count]) && ++count < MAX_NICS)
		;

	bool complete = count && !face_device(count);

	if (complete)
		visit_below(&tour, &(struct place){.node = &tree_root});
	while (count)
		facts_end(&tour.facts[--count]);
	return complete;
}
