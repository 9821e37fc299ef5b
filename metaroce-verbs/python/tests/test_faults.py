"""Bad arguments, ranks that fail, and signals."""

import os
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import ones
from torch._C import _distributed_c10d as c10d
from torch.distributed import DistBackendError, ReduceOp
from torch.nn.parallel import DistributedDataParallel as DDP

from ranks import FORK, forks, job, still_works

SOON = timedelta(seconds=0.3)
MAX_CALLS = 16_384


def test_a_bad_argument_raises_at_once_and_leaves_the_group_usable():
    def freed(tensor, keeping=0):
        tensor.untyped_storage().resize_(keeping)
        return tensor

    def coalesced(op, *dtypes):
        options = c10d.ReduceScatterOptions()
        options.reduceOp = op
        outputs, inputs = ([ones(size).to(it) for it in dtypes] for size in [1, 2])
        dist.group.WORLD.reduce_scatter_single_coalesced(outputs, inputs, options)

    whole = ones(4)
    mistakes = {
        '"nccl" backend; `metaroce run`': lambda: dist.all_reduce(ones(1, device="meta")),
        'f32 has no reduction "and"': lambda: dist.all_reduce(ones(1), ReduceOp.BAND),
        "no reduction PREMUL_SUM": lambda: dist.all_reduce(
            ones(1), dist._make_nccl_premul_sum(2.0)
        ),
        "uint32 cannot be reduced": lambda: dist.all_reduce(ones(1).to(torch.uint32), ReduceOp.MAX),
        "must be below 2, not 5": lambda: dist.broadcast(ones(1), group_src=5),
        "cannot be -1": lambda: dist.isend(ones(1), 1, tag=-1),
        "needs another rank": lambda: dist.irecv(ones(1), 0),
        "2 ranks need a tensor each": lambda: dist.all_gather([ones(1)], ones(1)),
        "needs an input of 2": lambda: dist.all_gather([ones(2), ones(2)], ones(1)),
        "3 elements are not 2 for each": lambda: dist.all_gather_single(ones(3), ones(2)),
        "of one type": lambda: dist.reduce_scatter_single(ones(1).int(), ones(2)),
        "needs 1 elements": lambda: dist.gather(ones(1), [ones(2), ones(0)]),
        "do not divide 3 rows equally": lambda: dist.all_to_all_single(ones(3, 2), ones(3, 2)),
        r"\[3, -1\] do not divide": lambda: dist.all_to_all_single(ones(2), ones(2), [3, -1]),
        "overlap each other": lambda: dist.all_gather([whole[:2], whole[1:3]], ones(2)),
        "expanded": lambda: dist.all_reduce(ones(1).expand(3)),
        "only dense": lambda: dist.broadcast(ones(1).to_sparse(), 0),
        "only be summed": lambda: dist.all_reduce(ones(1).to_sparse(), ReduceOp.MAX),
        "has been freed": lambda: dist.all_reduce(freed(ones(4))),
        "freed or": lambda: dist.broadcast(freed(ones(2, 2).t()), 0),
        "or shrunk": lambda: dist.all_reduce(freed(ones(8)[::2], keeping=24)),
        "bool has no reduction": lambda: coalesced(ReduceOp.AVG, torch.float32, torch.bool),
        "complex64 cannot be": lambda: coalesced(ReduceOp.MAX, torch.float32, torch.complex64),
    }

    def work(rank):
        for message, mistake in mistakes.items():
            if rank == 0:
                with pytest.raises(ValueError, match=message):
                    mistake()
            still_works()

    job(work, size=2)


def test_a_call_beyond_the_limit_raises_at_once_and_leaves_the_group_usable():
    def work(rank):
        if rank == 0:
            ranks = dist.get_backend_impl().communicator
            receives = [ranks.receive([], 1, block=False) for _ in range(MAX_CALLS)]
            for call in [
                lambda: dist.all_reduce(ones(1)),
                lambda: dist.all_reduce(ones(1), async_op=True),
                lambda: dist.isend(ones(1), 1),
                lambda: dist.irecv(ones(1), 1),
            ]:
                with pytest.raises(ValueError, match=f"{MAX_CALLS} calls under way"):
                    call()
            receives.pop()
            threading.Timer(0.1, has_room.set).start()
        has_room.wait(0 if rank == 0 else 60)
        # Each of these is several calls, and there is room only for the first.
        with dist._coalescing_manager():
            for whole in (wholes := [torch.zeros(2) for _ in range(3)]):
                dist.all_gather_single(whole, ones(1))
        assert torch.cat(wholes).eq(1).all()
        dist.monitored_barrier()
        still_works()

    has_room = FORK.Event()
    job(work, size=2)


def test_a_copied_tensor_that_is_freed_during_its_call_fails_only_that_call():
    def work(rank):
        if rank == 1:
            is_freed.wait()
        freed, resized = ones(2, 2).t(), ones(2, 2).t()
        works = [dist.all_reduce(it, async_op=True) for it in [freed, resized]]
        if rank == 0:
            freed.untyped_storage().resize_(0)
            resized.resize_(3)
            is_freed.set()
            for _ in range(2):
                with pytest.raises(DistBackendError, match="has been freed"):
                    works[0].wait()
        works[1].wait()
        assert resized.eq(2).all()
        dist.barrier()

    is_freed = FORK.Event()
    job(work, size=2)


def test_ranks_need_not_agree_on_wait_all_ranks():
    def work(rank):
        group = dist.new_group()
        # Were a rank to wait for a report that never comes, it would outlast the test.
        for asker in range(3):
            dist.monitored_barrier(group, timedelta(hours=1), wait_all_ranks=rank == asker)
        if rank == 0:
            with pytest.raises(DistBackendError, match=r"ranks \[1, 2\] did not arrive"):
                dist.monitored_barrier(group, SOON, wait_all_ranks=True)
        dist.barrier()

    job(work)


def test_a_rank_that_differs_is_named_on_all_and_fails_only_its_group():
    def work(rank):
        group = dist.new_group([1, 2, 3])
        if rank > 0:
            with pytest.raises(
                DistBackendError, match=r"rank 1 called .* of 5 f32.* global rank 2"
            ):
                dist.all_reduce(ones(5 if rank == 2 else 4), group=group)
        still_works()

    job(work, size=4)


def test_a_dead_rank_is_named_in_a_wait_and_in_the_backward_pass():
    def work(rank):
        model = DDP(torch.nn.Linear(4, 4))
        loss, others = model(ones(4)).sum(), dist.new_group()
        dist.monitored_barrier(wait_all_ranks=True)
        if rank == 1:
            has_passed.acquire()
            has_passed.acquire()
            os.kill(os.getpid(), signal.SIGKILL)
        has_passed.release()
        pending = dist.barrier(others, async_op=True)
        with pytest.raises(RuntimeError, match="rank 1 died"):
            loss.backward()
        with pytest.raises(DistBackendError, match="rank 1 died"):
            pending.wait()
        assert pending.is_completed() and not pending.is_success()

    has_passed = FORK.Semaphore(0)
    job(work, dying=[1])


def test_timeouts_name_the_rank_that_is_late():
    def work(rank):
        hurried, monitored, patient = (
            dist.new_group(timeout=SOON),
            dist.new_group(),
            dist.new_group(),
        )
        dist.barrier()
        if rank == 0:
            with pytest.raises(DistBackendError, match="timed out: rank 1 is alive, but"):
                dist.recv(ones(1), 1, hurried)
            with pytest.raises(DistBackendError, match=r"rank 1 is alive, but .* 300ms"):
                dist.all_reduce(ones(1), group=hurried)
            with pytest.raises(DistBackendError, match=r"ranks \[1, 2\] did not arrive"):
                dist.monitored_barrier(monitored, SOON, wait_all_ranks=True)
            pending = dist.barrier(async_op=True)
            with pytest.raises(DistBackendError, match="the wait timed out"):
                pending.wait(SOON)
            dist.set_timeout(SOON, patient)
            with pytest.raises(DistBackendError, match="300ms"):
                dist.barrier(patient)
            is_done.set()
            pending.wait()
        else:
            is_done.wait()
            dist.barrier()

    is_done = FORK.Event()
    job(work)


def test_a_rank_that_never_comes_is_named():
    def work(rank):
        with pytest.raises(DistBackendError, match="rank 1 did not arrive"):
            store = dist.HashStore()
            dist.init_process_group("metaroce", store=store, rank=0, world_size=2, timeout=SOON)
        return True

    assert forks(work, 1) == [True]


def interrupted(act):
    """Sends SIGINT to this process while it does `act`, which must end by it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        try:
            act()
        except RuntimeError:
            threading.Event().wait(5)  # Torch's own wait raises before Python sees the signal.


@pytest.mark.parametrize("wait", ["all_reduce", "recv", "backward"])
def test_ctrl_c_interrupts_a_wait(wait):
    def work(rank):
        model = DDP(torch.nn.Linear(4, 4))
        loss = model(ones(4)).sum()
        waits = {
            "all_reduce": lambda: dist.all_reduce(ones(1)),
            "recv": lambda: dist.recv(ones(1), 1),
            "backward": loss.backward,
        }
        if rank == 0:
            interrupted(waits[wait])
            is_done.set()
        else:
            assert is_done.wait(30)

    is_done = FORK.Event()
    job(work, size=2)


def test_ctrl_c_interrupts_the_set_up():
    def work(rank):
        store = dist.HashStore()
        interrupted(lambda: dist.init_process_group("metaroce", store=store, rank=0, world_size=2))
        return True

    assert forks(work, 1) == [True]


def test_a_forked_child_is_refused_and_its_exit_does_no_harm():
    def child(_):
        with pytest.raises(RuntimeError, match="after a fork"):
            dist.all_reduce(ones(1))
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        dist.destroy_process_group()
        return True

    def work(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if rank == 1:
            has_forked.wait()
        future = dist.all_reduce(ones(1), async_op=True).get_future()
        if rank == 0:
            assert forks(child, 1) == [True]
            has_forked.set()
        assert future.wait()[0].item() == 2

    has_forked = FORK.Event()
    job(work, size=2)
