"""Runs a function on several ranks. They are forks, since to import torch takes seconds."""

import contextlib
import multiprocessing
import pickle
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

torch.set_num_threads(1)
FORK = multiprocessing.get_context("fork")
LIMIT = 120


def forks(work, size):
    """What `work(rank)` returns in each of `size` processes; None for one that dies."""

    def child(rank, pipe):
        try:
            outcome = True, work(rank)
        except BaseException:
            outcome = False, f"rank {rank}: {traceback.format_exc()}"
        pipe.send_bytes(pickle.dumps(outcome))

    children, outcomes = [], []
    try:
        for rank in range(size):
            ours, theirs = FORK.Pipe()
            process = FORK.Process(target=child, args=(rank, theirs))
            process.start()
            theirs.close()
            children.append((process, ours))
        for rank, (_, pipe) in enumerate(children):
            try:
                hung = False, f"rank {rank} hangs"
                outcomes.append(pickle.loads(pipe.recv_bytes()) if pipe.poll(LIMIT) else hung)
            except EOFError:
                outcomes.append((True, None))
    finally:
        for process, _ in children:
            process.kill()
            process.join()
    failures = [value for succeeded, value in outcomes if not succeeded]
    assert not failures, "\n".join(failures)
    return [value for _, value in outcomes]


def job(work, size=3, backend="metaroce", dying=(), **arguments):
    """The same in a process group. Exactly the ranks in `dying` must not return."""
    arguments.setdefault("timeout", timedelta(seconds=60))
    with tempfile.TemporaryDirectory() as folder:

        def member(rank):
            place = f"file://{folder}/store"
            dist.init_process_group(backend, place, rank=rank, world_size=size, **arguments)
            try:
                return [work(rank)]
            finally:
                with contextlib.suppress(AssertionError):  # `work` has destroyed it
                    dist.destroy_process_group()

        results = forks(member, size)
    assert [rank for rank, result in enumerate(results) if result is None] == list(dying)
    return [result and result[0] for result in results]


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def still_works(group=None):
    total = torch.ones(1)
    dist.all_reduce(total, group=group)
    assert total.item() == dist.get_world_size(group)
