"""The collectives without torch."""

import array
import contextlib
import inspect
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest

from metaroce import CommunicationError, Communicator, Options
from ranks import forks


def on_ranks(work, size=3):
    def run(communicator):
        with communicator:
            work(communicator)

    with ThreadPoolExecutor(size) as threads:
        list(threads.map(run, Communicator.loopback(size, Options(timeout=60))))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1", "i2", "u2", "i4", "u8", "c16"])
def test_reductions(dtype):
    def work(ranks):
        def numbers():
            return np.arange(10).astype(dtype)

        ranks.all_reduce(data := numbers().reshape(2, 5))
        assert (data.ravel() == 3 * numbers()).all()
        ranks.reduce(data := numbers(), 1)
        assert (data == numbers() * (3 if ranks.rank == 1 else 1)).all()
        due = np.array_split(3 * numbers(), 3)[ranks.rank]
        ranks.reduce_scatter(numbers(), data := np.zeros_like(due))
        assert (data == due).all()

    on_ranks(work)


@pytest.mark.parametrize("dtype", ["f4", ">i4", "c8", "S3", [("On", "i2"), ("b", "f8")]])
def test_any_items_are_moved(dtype):
    def work(ranks):
        rank, whole = ranks.rank, np.arange(9).astype(dtype)
        shares, blank = np.split(whole, [2, 2]), np.zeros_like
        ranks.broadcast(data := whole if rank == 2 else blank(whole), 2)
        assert (data == whole).all()
        ranks.all_gather(shares[rank], data := blank(whole), counts=[2, 0, 7])
        assert (data == whole).all()
        ranks.gather(shares[rank], data := None if rank else blank(whole), 0, counts=[2, 0, 7])
        assert rank or (data == whole).all()
        ranks.scatter(None if rank else whole, data := blank(whole[:3]), 0)
        assert (data == np.split(whole, 3)[rank]).all()
        ranks.all_to_all(whole, data := blank(whole))
        assert (data == np.tile(np.split(whole, 3)[rank], 3)).all()
        ranks.send(whole[:4], (rank + 1) % 3, tag=5)
        message = ranks.receive(data := blank(whole), tag=5)
        assert (message.source, message.count) == ((rank - 1) % 3, 4)
        assert (data[:4] == whole[:4]).all()

    on_ranks(work)


def test_other_buffers_scalars_and_lists():
    def work(ranks):
        ranks.all_gather(b"ab"[ranks.rank :][:1], text := bytearray(2))
        assert text == b"ab"
        ranks.all_reduce(parts := [array.array("d", [ranks.rank]), np.array(4.0)], "average")
        assert (parts[0][0], parts[1]) == (0.5, 4)
        with ranks.subgroup([1, 0]) as swapped:
            swapped.broadcast(flag := np.array([ranks.rank == 1]), 0)
            assert flag.all()

    on_ranks(work, size=2)


def test_a_handle_holds_its_buffer_until_the_call_ends():
    first, second = Communicator.loopback(2)
    handle = first.all_reduce(data := bytearray([1]), block=False)
    assert not handle.wait(0.01) and not handle.is_finished()
    with pytest.raises(BufferError):
        data.clear()
    second.all_reduce(bytearray([2]))
    assert handle.wait() and data == b"\3"
    data.clear()

    first.all_reduce(bytearray(1 << 20), block=False).abort()
    with pytest.raises(CommunicationError, match="rank 0 aborted") as error:
        second.all_reduce(bytearray(1 << 20))
    assert error.value.rank == 0


@pytest.mark.parametrize("fails", [False, True])
def test_the_finalizer_of_a_buffer_may_use_its_handle(fails):
    def work(_):
        (first, second), seen = Communicator.loopback(2), []
        data = np.ones(1)
        weakref.finalize(data, lambda: seen.append(handle.is_finished()))
        handle = first.all_reduce(data, block=False)
        del data
        second.close() if fails else second.all_reduce(np.ones(1))
        with pytest.raises(CommunicationError) if fails else contextlib.nullcontext():
            handle.wait()
        return seen

    # A deadlock here would hold the interpreter, so it gets a process of its own.
    assert forks(work, 1) == [[True]]


def test_a_bad_argument_is_refused():
    (alone,) = Communicator.loopback(1)
    for message, mistake in {
        "read-only": lambda: alone.all_reduce(b"a"),
        "C-contiguous": lambda: alone.all_reduce(np.ones((2, 2)).T),
        "Python objects": lambda: alone.broadcast(np.array([None]), 0),
        "not aligned": lambda: alone.all_reduce(np.frombuffer(bytearray(5), "f4", offset=1)),
        "cannot be reduced": lambda: alone.all_reduce(np.ones(1, ">f4")),
        "is none of": lambda: alone.all_reduce(np.ones(1), "mean"),
        "one type": lambda: alone.all_gather(np.ones(1), np.ones(1, "i8")),
        "a count for each": lambda: alone.all_gather(np.ones(1), np.ones(1), counts=[]),
        "cannot be NaN": lambda: alone.barrier(timeout=float("nan")),
    }.items():
        with pytest.raises(ValueError, match=message):
            mistake()
    alone.barrier()
    alone.close()
    with pytest.raises(RuntimeError, match="closed"):
        alone.barrier()


def test_a_bad_option_is_named():
    for message, options in {
        "must be metaroce.Options, not dict": {"planes": "lo"},
        "planes must be a string or a list of strings, not 2": Options(planes=2),
        "key_file must be a path, not True": Options(key_file=True),
        "timeout must be a number of seconds.*timedelta": Options(timeout=timedelta(seconds=5)),
        "setup_timeout must be a number of seconds from 0 up, not -1": Options(setup_timeout=-1),
    }.items():
        with pytest.raises(TypeError, match=message):
            Communicator.loopback(1, options)


def test_an_error_of_the_store_reaches_the_caller():
    class Broken:
        def set(self, key, value):
            raise OSError("no space")

        def get(self, key):
            return None

    with pytest.raises(OSError, match="no space"):
        Communicator.join_through(Broken(), 0, 2)


def test_ranks_join_from_the_environment_without_torch_and_may_just_exit(tmp_path):
    program = """
import metaroce, sys
ranks = metaroce.Communicator.join()
assert "torch" not in sys.modules
if ranks.rank == 1:
    ranks.send(b"last words", 0)
else:
    ranks.receive(words := bytearray(10), 1)
    try:
        ranks.barrier()
    except metaroce.CommunicationError as error:
        print(words.decode(), error)
"""
    # No other socket takes a port on this address.
    launch = {"WORLD_SIZE": "2", "MASTER_ADDR": f"127.70.{os.getpid() % 250}.1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", program],
            cwd=tmp_path,
            env=launch | {"RANK": rank},
            stdout=subprocess.PIPE,
        )
        for rank in "01"
    ]
    outputs = [rank.communicate(timeout=60)[0] for rank in ranks]
    assert outputs == [b"last words rank 1 left without calling this collective\n", b""]
    assert [rank.returncode for rank in ranks] == [0, 0]


def test_help_shows_every_default():
    for name, method in inspect.getmembers(Communicator, inspect.isroutine):
        if not name.startswith("_"):
            assert "Ellipsis" not in str(inspect.signature(method)), name
