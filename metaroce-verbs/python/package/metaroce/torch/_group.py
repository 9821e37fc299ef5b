"""The process group, which passes calls on to the backend.

Torch's own group would do that too, but through its dispatcher. That costs more than a small call
does, words its own refusal of a GPU tensor, and before 2.16 hides most methods of a `Work`.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ._backend import Backend
from ._work import Work


class Group(dist.ProcessGroup):
    def __init__(self, store: c10d.Store, backend: Backend) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self._backend = backend
        # A group keeps its name and devices in its backends, and leaves them what is not below.
        self._set_default_backend(self.BackendType.CUSTOM)
        self._register_backend(torch.device("cpu"), self.BackendType.CUSTOM, backend)

    def getBackendName(self) -> str:
        return self._backend.getBackendName()


_latest = threading.local()


def _profiled(name: str, call: Callable[[], Work]) -> Work:
    """The profiler's event lasts until the call has ended."""
    with torch.profiler.record_function(f"metaroce:{name}") as event:
        work = call()
        event._call_end_callbacks_on_future(work.get_future())
    return work


def _pass_on(name: str, last_type: type) -> Callable[..., object]:
    """`last_type` is that of the last argument, in the form of the call that the backend takes."""
    method = getattr(Backend, name)
    arity, last_name = method.__code__.co_argcount - 1, "tag" if last_type is int else "opts"

    def forward(group: Group, *arguments: Any, **keywords: Any) -> object:
        last = keywords.get(last_name) if keywords else arguments and arguments[-1]
        if (
            isinstance(last, last_type)
            and len(arguments) + len(keywords) == arity
            and len(keywords) < 2
        ):
            if torch._C._autograd._profiler_enabled():
                work = _profiled(name, lambda: method(group._backend, *arguments, **keywords))
            else:
                work = method(group._backend, *arguments, **keywords)
            if hasattr(_latest, "work"):
                _latest.work = work
            return work
        # Torch turns a short form, such as `broadcast(tensor, 0)`, into the full one and calls us
        # again. It would hide that call's work in one of its own.
        _latest.work = None
        try:
            wrapped = getattr(dist.ProcessGroup, name)(group, *arguments, **keywords)
            return _latest.work or wrapped
        finally:
            del _latest.work

    return forward


for _name, _last_type in {
    "allreduce": c10d.AllreduceOptions,
    "allreduce_coalesced": c10d.AllreduceCoalescedOptions,
    "reduce": c10d.ReduceOptions,
    "broadcast": c10d.BroadcastOptions,
    "allgather": c10d.AllgatherOptions,
    "allgather_coalesced": c10d.AllgatherOptions,
    "all_gather_single": c10d.AllgatherOptions,
    "all_gather_single_coalesced": c10d.AllgatherOptions,
    "gather": c10d.GatherOptions,
    "gather_single": c10d.GatherOptions,
    "scatter": c10d.ScatterOptions,
    "reduce_scatter": c10d.ReduceScatterOptions,
    "reduce_scatter_single": c10d.ReduceScatterOptions,
    "reduce_scatter_single_coalesced": c10d.ReduceScatterOptions,
    "alltoall": c10d.AllToAllOptions,
    "all_to_all_single": c10d.AllToAllOptions,
    "barrier": c10d.BarrierOptions,
    "send": int,
    "recv": int,
    "recv_anysource": int,
}.items():
    setattr(Group, _name, _pass_on(_name, _last_type))
