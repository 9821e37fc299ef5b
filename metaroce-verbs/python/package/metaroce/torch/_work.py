"""Calls that are under way."""

import contextlib
import threading
import time
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import CommunicationError, Handle
from . import _futures
from ._tensors import Loan


class Members:
    """The ranks of a group, as the job numbers them. The whole job has no list."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = ranks

    def translate(self, error: CommunicationError) -> dist.DistBackendError:
        message = f"metaroce: {error}"
        rank = error.rank
        if rank is not None and rank < len(self.ranks) and self.ranks[rank] != rank:
            message += f" (rank {rank} of this group is global rank {self.ranks[rank]})"
        return dist.DistBackendError(message)


class Work(dist.Work):
    """Some calls, which have `outputs` as their result once the works in `after` have ended too."""

    def __init__(
        self,
        handles: Sequence[Handle],
        outputs: Sequence[Tensor],
        loan: Loan,
        members: Members,
        after: Sequence["Work"] = (),
    ) -> None:
        super().__init__()
        self._handles, self._outputs, self._loan, self._members = handles, outputs, loan, members
        self._after = after
        # Letting go of a tensor under it can run a finalizer that looks at this work.
        self._lock = threading.RLock()
        self._future: Future[list[Tensor]] | None = None
        self._trigger: Future[None] | None = None
        self._backlog: Backlog | None = None

    def ends_within(self, seconds: float | None) -> bool:
        """Brings the result to the tensors if so, and raises if the call has failed."""
        deadline = None if seconds is None else time.monotonic() + seconds
        try:
            if not all(handle.wait(_until(deadline)) for handle in self._handles):
                return False
        except CommunicationError as error:
            self._leave_backlog()
            raise self._members.translate(error) from None
        if not all(work.ends_within(_until(deadline)) for work in self._after):
            return False
        try:
            with self._lock:
                self._loan.give_back()
        except ValueError as error:
            raise dist.DistBackendError(f"metaroce: the result has no place: {error}") from None
        finally:
            self._leave_backlog()
        self._after = ()
        return True

    def _leave_backlog(self) -> None:
        if self._backlog is not None:
            self._backlog.remove(self)

    def _unfinished(self) -> Handle | None:
        handles = (handle for work in (self, *self._after) for handle in work._handles)
        return next((handle for handle in handles if not handle.is_finished()), None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """If `timeout` passes first, this raises and the call goes on. Zero is no limit."""
        seconds = timeout.total_seconds() if timeout and timeout > timedelta() else None
        if not self.ends_within(seconds):
            raise dist.DistBackendError(f"metaroce: the wait timed out after {seconds} s")
        if self._future is not None:
            self._finish_future()
            self._future.wait()
        return True

    def is_completed(self) -> bool:
        try:
            return self.ends_within(0)
        except dist.DistBackendError:
            return True

    def exception(self) -> Exception | None:
        try:
            self.ends_within(0)
        except dist.DistBackendError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        if not self.ends_within(0):
            raise RuntimeError("the call has no result yet: wait for it first")
        return list(self._outputs)

    def synchronize(self) -> None:
        """Host memory has no stream to order."""

    def source_rank(self) -> int:
        source = self._handles[0].source if self._handles and self.ends_within(0) else None
        if source is None:
            raise RuntimeError("only a receive that has ended has a source")
        return source

    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        with self._lock:
            if self._future is not None:
                return self._future
            # DDP crashes on an exception that was set on a future, but not on one from a callback.
            self._trigger = Future()
            self._future = future = self._trigger.then(lambda _: self.result())
        self._watch()
        return future

    def _watch(self) -> None:
        if handle := self._unfinished():
            _futures.when_finished(handle, self._watch)
        else:
            self._finish_future()

    def _finish_future(self) -> None:
        with self._lock:
            trigger, self._trigger = self._trigger, None
        if trigger is not None:
            trigger.set_result(None)


class Backlog:
    """The works that nobody has seen the end of, oldest first."""

    def __init__(self) -> None:
        self._works: dict[Work, None] = {}
        self._lock = threading.Lock()

    def add(self, work: Work) -> Work:
        """Also lets go of those that have ended unwatched."""
        while (oldest := self._oldest()) is not None and oldest.is_completed():
            self.remove(oldest)
        with self._lock:
            self._works[work], work._backlog = None, self
        return work

    def _oldest(self) -> Work | None:
        with self._lock:
            return next(iter(self._works), None)

    def remove(self, work: Work) -> None:
        with self._lock:
            self._works.pop(work, None)

    def works(self) -> list[Work]:
        with self._lock:
            return list(self._works)

    def drain(self, deadline: float) -> None:
        """Gives the works until `deadline` to end, well or badly. A forked child cannot wait."""
        for work in self.works():
            with contextlib.suppress(RuntimeError):
                work.ends_within(_until(deadline))
            self.remove(work)


def _until(deadline: float | None) -> float | None:
    return None if deadline is None else max(0.0, deadline - time.monotonic())
