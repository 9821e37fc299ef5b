"""How a group comes by its communicator, and the shape in which torch gets it."""

import dataclasses
import sys
from collections.abc import Mapping
from datetime import timedelta
from types import FrameType

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed.constants import default_pg_timeout

from _metaroce_autoload import torch_release

from .. import CommunicationError, Communicator, Options
from . import _futures
from ._backend import Backend
from ._group import Group
from ._work import Members

_APART = 'give it its own with new_group(backend="metaroce")'


class _Store:
    """Torch's store, with a `get` that does not wait."""

    def __init__(self, store: c10d.Store) -> None:
        self._store = store

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)  # type: ignore[arg-type]

    def get(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None

    def host(self) -> str | None:
        store = self._store
        while isinstance(store, c10d.PrefixStore):
            store = store.underlying_store
        return store.host if isinstance(store, c10d.TCPStore) else None


def create(request: c10d._DistributedBackendOptions, pg_options: object) -> Backend | Group:
    is_mixed = _is_mixed(request, sys._getframe(1))
    members = Members(request.global_ranks_in_group)
    world = Backend.of_world() if members.ranks else None
    options = _options(pg_options)
    if world is not None:
        options = _inherit(options, world.settings, request.timeout)
    timeout = request.timeout.total_seconds() if options.timeout is None else options.timeout
    if world is not None and pg_options is None:
        communicator = world.communicator.subgroup(members.ranks)
    else:
        setup_timeout = timeout if options.setup_timeout is None else options.setup_timeout
        joining = dataclasses.replace(options, setup_timeout=setup_timeout)
        store, rank, size = _Store(request.store), request.group_rank, request.group_size
        try:
            communicator = Communicator.join_through(store, rank, size, joining, host=store.host())
        except CommunicationError as error:
            raise members.translate(error) from None
    _futures.hear_ctrl_c()
    backend = Backend(communicator, options, members, timeout)
    return backend if is_mixed else Group(request.store, backend)


def _is_mixed(request: c10d._DistributedBackendOptions, caller: FrameType) -> bool:
    """Whether the group has another backend too. If torch would lose that, this raises."""
    # A group holds one backend of each type, and all plugins have the type CUSTOM. Torch does not
    # tell us of another one, so only its own variable shows it.
    if (config := caller.f_locals.get("backend_config")) is not None:
        for name in config.get_device_backend_map().values():
            kind = dist.Backend.backend_type_map.get(name)
            if name != "metaroce" and kind == dist.ProcessGroup.BackendType.CUSTOM:
                raise RuntimeError(
                    f"metaroce cannot share a group with the plugin {name}; {_APART}"
                )
    # Torch's own group is named for the backend of its accelerator, if it has one.
    is_mixed = request.process_group is not None and request.process_group.name() != "custom"
    if is_mixed and torch_release() < (2, 16):
        raise RuntimeError(
            "metaroce can share a group with another backend from torch 2.16 on; "
            f"until then, {_APART}"
        )
    return is_mixed


def _inherit(own: Options, job: Options, timeout: timedelta) -> Options:
    """A subgroup's options. One that names only its planes must not lose the job's key."""
    # Torch gives its default to a group that was made with no `timeout`.
    if timeout != default_pg_timeout:
        job = dataclasses.replace(job, timeout=None, setup_timeout=None)
    given = {name: value for name, value in vars(own).items() if value is not None}
    return dataclasses.replace(job, **given)


def _options(pg_options: object) -> Options:
    if pg_options is None:
        return Options()
    if isinstance(pg_options, Mapping):
        return Options(**pg_options)
    if not isinstance(pg_options, Options):
        kind = type(pg_options).__qualname__
        raise TypeError(f"pg_options must be metaroce.Options or a dict of its fields, not {kind}")
    return pg_options
