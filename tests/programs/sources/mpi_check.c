/* Point-to-point, collective and one-sided MPI, with every word checked. The largest size is past the
 * point where libraries change from eager sends to RDMA. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_WORDS = 1 << 17, MOST_RANKS = 16, INCREMENTS = 5 };

static const int counts[] = {1, 500, MOST_WORDS};
static long outgoing[MOST_WORDS], incoming[MOST_WORDS];
static int rank, ranks;

static long word(int author, int index)
{
	return author * 1000003L + index;
}

static void fill(long *words, int count, int author)
{
	for (int i = 0; i < count; i++)
		words[i] = word(author, i);
}

static void expect(const char *what, long got, long wanted)
{
	if (got == wanted)
		return;
	fprintf(stderr, "rank %d: %s gave %ld and not %ld\n", rank, what, got, wanted);
	MPI_Abort(MPI_COMM_WORLD, 1);
}

static void expect_words(const char *what, long *words, int count, int author)
{
	for (int i = 0; i < count; i++)
		expect(what, words[i], word(author, i));
	memset(words, 0, count * sizeof(*words));
}

static int neighbour(int distance)
{
	return (rank + ranks + distance) % ranks;
}

static void point_to_point(int count)
{
	fill(outgoing, count, rank);
	for (int distance = 1; distance < ranks; distance++) {
		MPI_Sendrecv(outgoing, count, MPI_LONG, neighbour(distance), distance, incoming, count,
			     MPI_LONG, neighbour(-distance), distance, MPI_COMM_WORLD,
			     MPI_STATUS_IGNORE);
		expect_words("MPI_Sendrecv", incoming, count, neighbour(-distance));
	}
}

static void collectives(int count)
{
	int share = count > ranks ? count / ranks : 1;

	if (rank == 1)
		fill(incoming, count, 1);
	MPI_Bcast(incoming, count, MPI_LONG, 1, MPI_COMM_WORLD);
	expect_words("MPI_Bcast", incoming, count, 1);

	fill(outgoing, count, rank);
	MPI_Allreduce(outgoing, incoming, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	for (int i = 0; i < count; i++)
		expect("MPI_Allreduce", incoming[i], (word(0, i) + word(ranks - 1, i)) * ranks / 2);

	for (int peer = 0; peer < ranks; peer++)
		fill(outgoing + peer * share, share, rank * MOST_RANKS + peer);
	MPI_Alltoall(outgoing, share, MPI_LONG, incoming, share, MPI_LONG, MPI_COMM_WORLD);
	for (int peer = 0; peer < ranks; peer++)
		expect_words("MPI_Alltoall", incoming + peer * share, share, peer * MOST_RANKS + rank);
}

static void put_and_get(MPI_Win window, long *exposed, int count)
{
	int far = ranks / 2 - 1;

	fill(outgoing, count, rank);
	MPI_Win_fence(0, window);
	MPI_Put(outgoing, count, MPI_LONG, neighbour(far), 0, count, MPI_LONG, window);
	MPI_Win_fence(0, window);
	MPI_Get(incoming, count, MPI_LONG, neighbour(-far), 0, count, MPI_LONG, window);
	MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
	expect_words("MPI_Put", exposed, count, neighbour(-far));
	expect_words("MPI_Get", incoming, count, neighbour(-2 * far));
}

/* Each value of a shared counter must be seen exactly once. */
static void count_together(MPI_Win window)
{
	long one = 1, seen, sum = 0, total = (long)ranks * INCREMENTS;

	MPI_Barrier(MPI_COMM_WORLD);
	MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
	for (int i = 0; i < INCREMENTS; i++) {
		MPI_Fetch_and_op(&one, &seen, MPI_LONG, 0, 0, MPI_SUM, window);
		MPI_Win_flush(0, window);
		sum += seen;
	}
	MPI_Win_unlock(0, window);
	MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	expect("MPI_Fetch_and_op", sum, total * (total - 1) / 2);
}

/* Lets a test act between two steps of the job, which goes on once the file exists. */
static void wait_at(const char *gate)
{
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 0)
		fputs("waiting at the gate\n", stderr);
	while (access(gate, F_OK) != 0)
		usleep(10000);
}

int main(int argc, char **argv)
{
	long *exposed = calloc(MOST_WORDS, sizeof(*exposed));
	MPI_Win window;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	expect("a count of 2 to 16 ranks", ranks >= 2 && ranks <= MOST_RANKS, 1);
	MPI_Win_create(exposed, sizeof(outgoing), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	for (size_t i = 0; i < sizeof(counts) / sizeof(counts[0]); i++) {
		point_to_point(counts[i]);
		collectives(counts[i]);
		put_and_get(window, exposed, counts[i]);
		if (i == 1 && argc > 1)
			wait_at(argv[1]);
	}
	count_together(window);
	MPI_Win_free(&window);
	printf("rank %d of %d passed\n", rank, ranks);
	MPI_Finalize();
	free(exposed);
	return 0;
}
