"""Each call of torch.distributed against a serial result."""

import ctypes
import functools
import gc
import resource
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

from ranks import FORK, job, same, still_works

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
OTHERS = [torch.bool, torch.complex64, torch.uint32, torch.float8_e4m3fn]
SERIAL = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def data(seed, *shape, dtype=torch.float32):
    return torch.randint(0, 5, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def strided(tensor):
    """The same values with gaps between them."""
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def test_every_reduction_of_every_type():
    def work(rank):
        for dtype in [*FLOATS, *INTEGERS, torch.bool]:
            inputs = [data(seed, 6, 5, dtype=dtype) for seed in range(3)]
            ops = list(SERIAL.items())[: 4 if dtype in FLOATS else None]
            results = {op: functools.reduce(serial, inputs) for op, serial in ops}
            if dtype in FLOATS:
                results[ReduceOp.AVG] = (results[ReduceOp.SUM].double() / 3).to(dtype)
            for op, result in results.items():
                dist.all_reduce(everywhere := inputs[rank].clone(), op)
                same(everywhere, result)
                dist.reduce(rooted := inputs[rank].clone(), 1, op)
                same(rooted, result if rank == 1 else inputs[rank])
                dist.reduce_scatter_single(
                    share := torch.empty(2, 5, dtype=dtype), inputs[rank], op
                )
                same(share, result.chunk(3)[rank])
        dist.reduce(number := torch.tensor([1 + 2j]), 0)
        assert rank != 0 or number.item() == 3 + 6j

    job(work)


@pytest.mark.parametrize("form", [torch.clone, strided])
@pytest.mark.parametrize("async_op", [False, True])
def test_every_collective_in_every_shape(form, async_op):
    def call(collective, *arguments):
        work = collective(*arguments, async_op=async_op)
        assert (work is not None) == async_op
        if async_op:
            work.wait()

    def check(rank, shape, dtype):
        def of(seed):
            return form(data(seed, *shape, dtype=dtype))

        def blanks():
            return [of(99) for _ in range(3)]

        inputs = [of(seed) for seed in range(3)]
        whole = torch.stack(inputs)
        call(dist.broadcast, tensor := of(rank), 2)
        same(tensor, inputs[2])
        call(dist.all_gather, tensors := blanks(), of(rank))
        same(tensors, inputs)
        call(dist.all_gather_single, tensor := form(torch.stack(blanks())), of(rank))
        same(tensor, whole)
        call(dist.gather, of(rank), tensors := blanks() if rank == 1 else None, 1)
        same(tensors, inputs if rank == 1 else None)
        call(dist.gather_single, of(rank), tensor := form(torch.stack(blanks())), 1)
        same(tensor, whole if rank == 1 else torch.stack(blanks()))
        call(dist.scatter, tensor := of(99), inputs if rank == 2 else None, 2)
        same(tensor, inputs[rank])
        sent, due = ([of(3 * rank + to) for to in range(3)], [of(3 * it + rank) for it in range(3)])
        call(dist.all_to_all, tensors := blanks(), sent)
        same(tensors, due)
        call(dist.all_to_all_single, tensor := form(torch.stack(blanks())), form(torch.stack(sent)))
        same(tensor, torch.stack(due))
        if dtype == torch.float32:
            call(dist.all_reduce, tensor := of(rank))
            same(tensor, whole.sum(0))
            call(dist.reduce_scatter, tensor := of(99), sent)
            same(tensor, sum(due))

    def work(rank):
        for shape in [(), (0,), (3, 0), (3, 9001)]:
            check(rank, shape, torch.float32)
        for dtype in OTHERS:
            check(rank, (2, 3), dtype)

    job(work)


def test_uneven_shares():
    def work(rank):
        shares = [data(it, 7 * it, 2) for it in range(3)]
        dist.all_gather(found := [torch.empty_like(it) for it in shares], shares[rank])
        same(found, shares)
        dist.reduce_scatter(share := torch.empty_like(shares[rank]), shares)
        same(share, 3 * shares[rank])

        def block(source, to):
            return data(3 * source + to, (source + 2 * to) % 4, 3000)

        sent, due = [block(rank, it) for it in range(3)], [block(it, rank) for it in range(3)]
        dist.all_to_all(found := [torch.empty_like(it) for it in due], sent)
        same(found, due)
        rows = [len(it) for it in due], [len(it) for it in sent]
        dist.all_to_all_single(whole := torch.empty_like(torch.cat(due)), torch.cat(sent), *rows)
        same(whole, torch.cat(due))

    job(work)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_coalesced_and_functional_calls():
    def work(rank):
        def pair(seed):
            return [data(seed, 3, 2), strided(data(seed, 6))]

        sums = [sum(it) for it in zip(*map(pair, range(3)), strict=True)]
        wholes = [torch.cat(it) for it in zip(*map(pair, range(3)), strict=True)]
        same(dist.all_reduce_coalesced(pair(rank), async_op=True).wait(), sums)
        dist.all_gather_coalesced(found := [pair(9) for _ in range(3)], pair(rank))
        same(found, [pair(it) for it in range(3)])
        with dist._coalescing_manager():
            for output, input in zip(found := [0 * it for it in wholes], pair(rank), strict=True):
                dist.all_gather_single(output, input)
        same(found, wholes)
        world = dist.group.WORLD
        shares = functional.reduce_scatter_tensor_coalesced(pair(rank), "sum", [0, 0], world)
        same([it + 0 for it in shares], [it.chunk(3)[rank] for it in sums])
        # This result is a wrapper, with no memory of its own.
        dist.all_reduce(lazy := functional.all_reduce(torch.ones(2), "sum", world))
        same(lazy + 0, torch.full([2], 9.0))

    job(work)


def test_tensors_may_alias_each_other():
    def work(rank):
        inputs = [data(seed, 30_000) for seed in range(3)]
        whole = inputs[rank].repeat(3)
        dist.all_gather_single(whole, whole.chunk(3)[rank])
        same(whole, torch.cat(inputs))
        whole = inputs[rank].repeat(3)
        dist.all_gather_single(whole, whole.chunk(3)[0])
        same(whole, torch.cat(inputs))
        whole = inputs[rank].clone()
        dist.reduce_scatter_single(whole.chunk(3)[rank], whole)
        same(whole.chunk(3)[rank], sum(inputs).chunk(3)[rank])
        whole = inputs[rank].clone()
        dist.all_to_all_single(whole, whole)
        same(whole, torch.cat([it.chunk(3)[rank] for it in inputs]))
        # One rank's careless list must not spoil what it passes on.
        found = [torch.empty(30_000)] * 3 if rank == 1 else [0 * it for it in inputs]
        dist.all_gather(found, inputs[rank])
        same(found, [inputs[2]] * 3 if rank == 1 else inputs)

    job(work)


def test_parameters_views_and_inference_tensors():
    def work(rank):
        dist.all_reduce(weight := torch.nn.Parameter(torch.ones(2, 3).t()))
        same(weight.detach(), torch.full([3, 2], 2.0))
        with torch.inference_mode():
            tensor = strided(torch.ones(4))
        same(dist.all_reduce(tensor, async_op=True).get_future().wait(), [torch.full([4], 2.0)])
        odd = torch.frombuffer(bytearray(9), dtype=torch.float32, offset=1).fill_(1)
        dist.all_reduce(odd)
        same(odd, torch.full([2], 2.0))
        dist.gather(
            torch.tensor([1j]).conj(),
            found := None if rank else [torch.tensor([0j]) for _ in range(2)],
        )
        assert rank or found == [-1j, -1j]
        dist.broadcast(tensor := torch.zeros(3) if rank else torch.ones(1).expand(3), 0)
        same(tensor, torch.ones(3))

    job(work, size=2)


def test_sparse_tensors_are_summed():
    def work(rank):
        inputs = [data(seed, 5, 4) * (data(seed, 5, 1) > 2) * seed for seed in range(3)]
        for sparse_dims in [1, 2]:
            dist.all_reduce(tensor := inputs[rank].to_sparse(sparse_dims))
            same(tensor.to_dense(), sum(inputs))

    job(work)


def test_objects():
    def work(rank):
        things = [{"rank": it, "text": "x" * 30_000 * it} for it in range(3)]
        dist.all_gather_object(found := [None] * 3, things[rank])
        assert found == things
        dist.gather_object(things[rank], found := [None] * 3 if rank == 1 else None, dst=1)
        assert rank != 1 or found == things
        dist.broadcast_object_list(found := things[:] if rank == 2 else [None] * 3, src=2)
        assert found == things
        dist.scatter_object_list(found := [None], things if rank == 0 else None)
        assert found == [things[rank]]
        if rank == 0:
            dist.send_object_list(things, 2)
        elif rank == 2:
            assert dist.recv_object_list(found := [None] * 3, 0) == 0
            assert found == things

    job(work)


def test_messages_match_by_tag_and_source():
    def work(rank):
        if rank == 0:
            late = dist.irecv(second := strided(torch.zeros(50_000)), 1, tag=2)
            assert not late.is_completed()
            sources = {dist.recv(torch.zeros(1), tag=1) for _ in range(2)}
            assert sources == {1, 2}
        else:
            dist.send(torch.ones(1), 0, tag=1)
        dist.barrier()
        if rank == 1:
            dist.isend(data(1, 50_000), 0, tag=2)  # neither the work nor the tensor is kept
        elif rank == 0:
            while not late.is_completed():
                time.sleep(0.001)
            same(second, data(1, 50_000))
        ring = [
            dist.P2POp(dist.isend, data(rank, 50_000), (rank + 1) % 3),
            dist.P2POp(dist.irecv, found := torch.zeros(50_000), (rank - 1) % 3),
        ]
        for request in dist.batch_isend_irecv(ring):
            request.wait()
        same(found, data((rank - 1) % 3, 50_000))

    job(work)


@pytest.mark.parametrize("backend", ["metaroce", "gloo"])
def test_a_message_may_be_shorter_than_its_tensor(backend):
    def work(rank):
        if rank == 0:
            dist.send(torch.ones(2), 1)
        else:
            dist.recv(found := torch.full([3], 7.0), 0)
            assert found.tolist() == [1, 1, 7]
        dist.barrier()

    job(work, size=2, backend=backend)


def test_works_and_futures():
    started = FORK.Event()

    def work(rank):
        if rank == 1:
            started.wait()
        works = [dist.all_reduce(torch.full([2000], it), async_op=True) for it in range(40)]
        futures = [it.get_future().then(lambda it: it.value()[0][0].item()) for it in works]
        if rank == 0:
            assert not works[0].is_completed() and not futures[0].done()
            started.set()
        assert works[-1].wait() and works[-1].get_future().done() and works[-1].is_success()
        same(works[-1].result(), [torch.full([2000], 78)])
        assert torch.futures.wait_all(futures) == list(range(0, 80, 2))

        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

        first = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        assert first.then(again).then(again).wait()[0].item() == 8

    job(work, size=2)


def test_the_profiler_shows_each_call():
    def work(rank):
        with torch.profiler.profile() as profile:
            still_works()
            dist.barrier(async_op=True).wait()
        names = [event.name for event in profile.events() if "metaroce" in event.name]
        assert names == ["metaroce:allreduce", "metaroce:barrier"]

    job(work, size=2)


def test_the_short_forms_of_a_group():
    def work(rank):
        world, tensor = dist.group.WORLD, torch.ones(1)
        world.allreduce(tensor).wait()
        world.allreduce([tensor], ReduceOp.PRODUCT).wait()
        world.broadcast(tensor, 1).wait()
        last = world.allreduce([tensor])
        while not last.is_completed():
            time.sleep(0.001)
        world.barrier().wait()
        assert (tensor.item(), world.name(), dist.get_backend()) == (8, "metaroce", "metaroce")

    job(work, size=2)


def test_a_barrier_waits_for_the_collectives_before_it():
    def work(rank):
        for wait in [dist.barrier, lambda: dist.barrier(async_op=True).get_future().wait()]:
            dist.all_reduce(tensor := strided(torch.ones(1 << 19)), async_op=True)
            wait()
            same(tensor, torch.full([1 << 19], 2.0))

    job(work, size=2)


def test_a_tensor_lives_as_long_as_its_call_and_no_longer():
    started = FORK.Event()

    def work(rank):
        tensor = torch.ones(1 << 18)
        storage = weakref.ref(tensor.untyped_storage())
        if rank == 1:
            started.wait()
        dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            tensor.set_()
            del tensor
            gc.collect()
            assert storage() is not None
            started.set()
        dist.barrier()
        assert storage() is None if rank == 0 else tensor.eq(2).all()

    job(work, size=2)


def test_contiguous_tensors_are_not_copied():
    def work(rank):
        halves = [torch.ones(32 << 20, dtype=torch.uint8) for _ in range(2)]
        own = torch.ones_like(halves[0])
        dist.all_gather([it[: 1 << 20] for it in halves], own[: 1 << 20])
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        dist.broadcast(own, 0)
        dist.all_gather(halves, own)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 24 << 10

    job(work, size=2)


def test_a_call_goes_on_while_python_is_held():
    has_result = FORK.Semaphore(0)

    def work(rank):
        request = dist.all_reduce(torch.ones(1 << 19), async_op=True)
        if rank == 1:
            request.wait()
            has_result.release()
            return
        # A call through PyDLL keeps the interpreter to itself.
        assert ctypes.PyDLL(None).sem_wait(ctypes.c_void_p(has_result._semlock.handle)) == 0
        request.wait()

    job(work, size=2)


def test_subgroups_work_side_by_side():
    def work(rank):
        groups = [(ranks, dist.new_group(ranks)) for ranks in [[0, 1], [1, 2], [0, 1], [2]]]
        groups = [(ranks, group) for ranks, group in groups if rank in ranks]
        if rank != 1:
            groups.append(([0, 2], dist.new_group([0, 2], use_local_synchronization=True)))
        found = {}

        def run(ranks, group):
            dist.broadcast(tensor := torch.full([20_000], rank), ranks[-1], group)
            found[group] = tensor[-1].item()

        threads = [threading.Thread(target=run, args=it) for it in groups]
        for act in [threading.Thread.start, threading.Thread.join]:
            list(map(act, threads))
        assert found == {group: ranks[-1] for ranks, group in groups}
        dist.destroy_process_group(groups[0][1])
        still_works()

    job(work)
