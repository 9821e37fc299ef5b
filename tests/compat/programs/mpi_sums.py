"""Checks all-reduces of several sizes under any MPI."""

from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
for count in (1, 1000, 300_000):
    values = array("q", (world.rank + i for i in range(count)))
    world.Allreduce(MPI.IN_PLACE, values)
    base = sum(range(world.size))
    assert list(values) == [base + world.size * i for i in range(count)]
