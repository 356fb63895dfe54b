"""mpi4py's pickled objects, its buffers and its windows. It starts MPI for several threads."""

import random

from mpi4py import MPI

world = MPI.COMM_WORLD
rank, ranks = world.rank, world.size


def content(author):
    return random.Random(author).randbytes(1 << 20)


for distance in range(1, ranks):
    source = (rank - distance) % ranks
    assert world.sendrecv({"from": content(rank)}, (rank + distance) % ranks, source=source) == {
        "from": content(source)}
assert world.allgather(rank) == list(range(ranks))

exposed, fetched, far = bytearray(content(rank)), bytearray(1 << 20), (rank + ranks // 2) % ranks
window = MPI.Win.Create(exposed, comm=world)
window.Fence()
window.Get(fetched, far)
window.Fence()
window.Free()
assert fetched == content(far)
print(f"rank {rank} of {ranks} passed\n", end="", flush=True)
