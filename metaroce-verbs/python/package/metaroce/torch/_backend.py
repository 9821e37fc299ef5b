"""Torch's collectives, as ours. Torch names these methods, and gives their arguments."""

import atexit
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .. import CommunicationError, Communicator, Handle, Options
from ._sparse import sum_sparse
from ._tensors import Loan, only, require_cpu
from ._work import Backlog, Members, Work

if TYPE_CHECKING:
    from .._native import _Op

_REDUCTIONS: dict[int, "_Op"] = {
    dist.ReduceOp.SUM.value: "sum",
    dist.ReduceOp.AVG.value: "average",
    dist.ReduceOp.PRODUCT.value: "product",
    dist.ReduceOp.MIN.value: "min",
    dist.ReduceOp.MAX.value: "max",
    dist.ReduceOp.BAND.value: "and",
    dist.ReduceOp.BOR.value: "or",
    dist.ReduceOp.BXOR.value: "xor",
}
# Torch's tags have 32 bits, so no program can use this one.
_ARRIVAL_TAG = 1 << 32
# The seconds that calls which nobody has waited for get to end when their group is destroyed.
_GRACE = 2.0

Tensors = list[Tensor]
# A method of the communicator that lacks only `block` and `timeout`.
_Call = Callable[..., Handle]


class _Options(Protocol):
    asyncOp: bool
    timeout: timedelta


class _Rooted(_Options, Protocol):
    rootRank: int


class _Reducing(_Options, Protocol):
    reduceOp: Any


class _RootedReducing(_Rooted, _Reducing, Protocol): ...


class Backend(c10d.Backend):
    # Torch 2.14 crashes on a backend that lacks any of these, or `options`.
    supports_splitting = supports_coalescing = supports_time_estimate = False
    supports_shrinking = supports_reconfigure = supports_window = False

    # Torch keeps only the C++ half of a backend alive.
    _open: ClassVar[list["Backend"]] = []

    def __init__(
        self, communicator: Communicator, settings: Options, members: Members, timeout: float
    ) -> None:
        super().__init__(communicator.rank, communicator.size)
        self.communicator, self.settings = communicator, settings
        self._members, self._timeout = members, timeout
        self._collectives, self._sends = Backlog(), Backlog()
        self._calls = 0
        self._open.append(self)

    @classmethod
    def of_world(cls) -> "Backend | None":
        return next((it for it in reversed(cls._open) if not it._members.ranks), None)

    def getBackendName(self) -> str:
        return "metaroce"

    @property
    def options(self) -> c10d.Backend.Options:
        return c10d.Backend.Options(self.getBackendName(), timedelta(seconds=self._timeout))

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from zero."""

    def shutdown(self) -> None:
        self._shut_down([self])

    @staticmethod
    def _shut_down(backends: Sequence["Backend"]) -> None:
        deadline = time.monotonic() + _GRACE
        try:
            for backend in backends:
                backend._collectives.drain(deadline)
                backend._sends.drain(deadline)
        finally:
            for backend in backends:
                backend.abort()

    def abort(self) -> None:
        self.communicator.close()
        if self in self._open:
            self._open.remove(self)

    def _make(
        self,
        opts: _Options,
        outputs: Sequence[Tensor],
        loan: Loan,
        *calls: _Call,
        after: Sequence[Work] = (),
    ) -> Work:
        block = not opts.asyncOp
        handles = self._begin(calls, block, self._timeout_of(opts))
        work = Work(handles, outputs, loan, self._members, after)
        return work if block else self._collectives.add(work)

    def _begin(self, calls: Sequence[_Call], block: bool, timeout: float) -> list[Handle]:
        """Begins all or none of `calls`. All but the first must be known to have good arguments."""
        handles: list[Handle] = []
        try:
            for call in calls:
                # Several calls go on side by side, and only the last needs to block.
                blocks = block and call is calls[-1]
                try:
                    handles.append(call(block=blocks, timeout=timeout))
                except ValueError:
                    if not handles:
                        raise
                    # The rank has too many calls under way. It is too late to refuse, so make room.
                    for handle in handles:
                        handle.wait()
                    handles.append(call(block=blocks, timeout=timeout))
        except CommunicationError as error:
            raise self._members.translate(error) from None
        self._calls += 1
        return handles

    def _timeout_of(self, opts: _Options) -> float:
        seconds = opts.timeout.total_seconds()
        return seconds if seconds > 0 else self._timeout

    def _one_each(self, tensors: Sequence[Tensor]) -> list[int]:
        """The elements in each of a list that has a tensor for each rank."""
        if len(tensors) != self.communicator.size:
            raise ValueError(f"{self.size()} ranks need a tensor each, not {len(tensors)} in all")
        return [tensor.numel() for tensor in tensors]

    def _require_share(self, share: Tensor, whole: Tensor) -> None:
        ranks = self.communicator.size
        if share.numel() * ranks != whole.numel():
            raise ValueError(
                f"{whole.numel()} elements are not {share.numel()} for each of {ranks} ranks"
            )
        if share.dtype != whole.dtype:
            raise ValueError(
                f"a call needs tensors of one type, not {share.dtype} and {whole.dtype}"
            )

    def _at_root(self, lists: list[Tensors], own: Tensor, root: int) -> Tensors:
        """The root's list in a gather or a scatter. The other ranks know only their own size."""
        if root != self.communicator.rank:
            return []
        if set(counts := self._one_each(only(lists))) != {own.numel()}:
            raise ValueError(f"each tensor of the list needs {own.numel()} elements, not {counts}")
        return lists[0]

    def allreduce(self, tensors: Tensors, opts: _Reducing) -> Work:
        if only(tensors).is_sparse:
            return self.allreduce_sparse(tensors, opts)
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: _Reducing) -> Work:
        loan = Loan()
        call = partial(self.communicator.all_reduce, loan.write(tensors), _reduction(opts))
        return self._make(opts, tensors, loan, call)

    def allreduce_sparse(self, tensors: Tensors, opts: _Reducing) -> Work:
        """It blocks: its later calls depend on its first, and must keep their place in line."""
        if _reduction(opts) != "sum":
            raise ValueError("a sparse tensor can only be summed")
        require_cpu(only(tensors))
        try:
            sum_sparse(self.communicator, tensors[0], self._timeout_of(opts))
        except CommunicationError as error:
            raise self._members.translate(error) from None
        return self._make(opts, tensors, Loan())

    def reduce(self, tensors: Tensors, opts: _RootedReducing) -> Work:
        loan, root = Loan(), opts.rootRank
        lend = loan.write if root == self.communicator.rank else loan.read
        call = partial(self.communicator.reduce, lend([only(tensors)]), root, _reduction(opts))
        return self._make(opts, tensors, loan, call)

    def broadcast(self, tensors: Tensors, opts: _Rooted) -> Work:
        loan, root = Loan(), opts.rootRank
        lend = loan.read if root == self.communicator.rank else loan.write
        call = partial(self.communicator.broadcast, lend([only(tensors)]), root)
        return self._make(opts, tensors, loan, call)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: _Options) -> Work:
        loan, counts = Loan(), self._one_each(only(outputs))
        memory = loan.read([only(inputs)]), loan.write(outputs[0])
        call = partial(self.communicator.all_gather, *memory, counts=counts)
        return self._make(opts, outputs[0], loan, call)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: _Options) -> Work:
        counts = [tensor.numel() for tensor in inputs]
        if [[it.numel() for it in tensors] for tensors in outputs] != [counts] * self.size():
            raise ValueError(f"each of {self.size()} ranks needs a list with {counts} elements")
        loan, flat = Loan(), [tensor for tensors in outputs for tensor in tensors]
        call = partial(self.communicator.all_gather, loan.read(inputs), loan.write(flat))
        return self._make(opts, flat, loan, call)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: _Options) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: _Options
    ) -> Work:
        loan, calls = Loan(), []
        for output, input in zip(outputs, inputs, strict=True):
            self._require_share(input, output)
            calls.append(
                partial(self.communicator.all_gather, loan.read([input]), loan.write([output]))
            )
        return self._make(opts, outputs, loan, *calls)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: _Reducing) -> Work:
        loan, counts = Loan(), self._one_each(only(inputs))
        memory = loan.read(inputs[0]), loan.write([only(outputs)])
        call = partial(self.communicator.reduce_scatter, *memory, _reduction(opts), counts=counts)
        return self._make(opts, outputs, loan, call)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: _Reducing) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: _Reducing
    ) -> Work:
        loan, calls, op = Loan(), [], _reduction(opts)
        for output, input in zip(outputs, inputs, strict=True):
            self._require_share(output, input)
            memory = loan.read([input]), loan.write([output])
            self.communicator._require_reduction(memory[0], op)
            calls.append(partial(self.communicator.reduce_scatter, *memory, op))
        return self._make(opts, outputs, loan, *calls)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: _Rooted) -> Work:
        return self._gather(self._at_root(outputs, only(inputs), opts.rootRank), inputs, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: _Rooted) -> Work:
        return self._gather([output] if opts.rootRank == self.rank() else [], [input], opts)

    def _gather(self, outputs: Tensors, inputs: Tensors, opts: _Rooted) -> Work:
        loan = Loan()
        call = partial(
            self.communicator.gather, loan.read(inputs), loan.write(outputs), opts.rootRank
        )
        return self._make(opts, outputs, loan, call)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: _Rooted) -> Work:
        loan, shares = Loan(), self._at_root(inputs, only(outputs), opts.rootRank)
        call = partial(
            self.communicator.scatter, loan.read(shares), loan.write(outputs), opts.rootRank
        )
        return self._make(opts, outputs, loan, call)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: _Options) -> Work:
        return self._exchange(
            (outputs, self._one_each(outputs)), (inputs, self._one_each(inputs)), opts
        )

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        received_rows: list[int],
        sent_rows: list[int],
        opts: _Options,
    ) -> Work:
        received = _blocks(output, received_rows, self.communicator.size)
        sent = _blocks(input, sent_rows, self.communicator.size)
        return self._exchange(([output], received), ([input], sent), opts)

    def _exchange(
        self, into: tuple[Tensors, list[int]], out_of: tuple[Tensors, list[int]], opts: _Options
    ) -> Work:
        loan, (outputs, received), (inputs, sent) = Loan(), into, out_of
        memory = loan.read(inputs), loan.write(outputs)
        call = partial(self.communicator.all_to_all, *memory, sent=sent, received=received)
        return self._make(opts, outputs, loan, call)

    def barrier(self, opts: _Options) -> Work:
        """As Gloo's does, it also waits for the collectives before it."""
        earlier = self._collectives.works()
        return self._make(opts, [], Loan(), self.communicator.barrier, after=earlier)

    def monitored_barrier(self, opts: _Options, wait_all_ranks: bool = False) -> None:
        """Any barrier names a rank that is missing. With `wait_all_ranks`, rank 0 names all."""
        ranks, earlier = self.communicator, self._collectives.works()
        # The ranks need not agree on `wait_all_ranks`, so they always report to rank 0.
        calls: list[_Call]
        if ranks.rank == 0:
            calls = [partial(ranks.receive, [], it, _ARRIVAL_TAG) for it in range(1, ranks.size)]
        else:
            calls = [partial(ranks.send, [], 0, _ARRIVAL_TAG)]
        *reports, barrier = self._begin([*calls, ranks.barrier], False, self._timeout_of(opts))
        try:
            Work([barrier, *reports], [], Loan(), self._members, earlier).wait()
        except dist.DistBackendError as error:
            awaited = reports if wait_all_ranks and ranks.rank == 0 else []
            missing = [rank for rank, report in enumerate(awaited, 1) if not _succeeds(report)]
            if not missing:
                raise
            raise dist.DistBackendError(f"{error}; ranks {missing} did not arrive") from None

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        loan = Loan()
        memory = loan.read([only(tensors)])
        handle = self.communicator.send(memory, peer, tag, block=False, timeout=self._timeout)
        return self._sends.add(Work([handle], tensors, loan, self._members))

    def recv(self, tensors: Tensors, peer: int | None, tag: int) -> Work:
        loan = Loan()
        memory = loan.write([only(tensors)])
        handle = self.communicator.receive(memory, peer, tag, block=False, timeout=self._timeout)
        return Work([handle], tensors, loan, self._members)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)


# This comes after the handlers that close every communicator, and so runs before them.
atexit.register(lambda: Backend._shut_down(Backend._open[::-1]))


def _reduction(opts: _Reducing) -> "_Op":
    kind = opts.reduceOp.op
    if kind.value not in _REDUCTIONS:
        raise ValueError(f"the metaroce backend has no reduction {kind.name}")
    return _REDUCTIONS[kind.value]


def _blocks(tensor: Tensor, rows: list[int], ranks: int) -> list[int]:
    """The elements for each rank. With no `rows`, all get equally many."""
    if tensor.dim() == 0:
        raise ValueError("an all-to-all needs tensors that have rows")
    if not rows and len(tensor) % ranks:
        raise ValueError(f"{ranks} ranks do not divide {len(tensor)} rows equally")
    if rows and (sum(rows) != len(tensor) or min(rows) < 0):
        raise ValueError(f"the split sizes {rows} do not divide {len(tensor)} rows")
    return [count * tensor.shape[1:].numel() for count in rows or [len(tensor) // ranks] * ranks]


def _succeeds(handle: Handle) -> bool:
    try:
        return handle.wait()
    except CommunicationError:
        return False
