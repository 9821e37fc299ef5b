"""How a group comes by its communicator, and the shape in which torch gets it."""

from collections.abc import Mapping

from torch._C import _distributed_c10d as c10d

from _metaroce_autoload import torch_release

from .. import CommunicationError, Communicator, Options
from . import _futures
from ._backend import Backend
from ._group import Group
from ._work import Members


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
    # Torch's own group is named for the backend of its accelerator, if it has one.
    is_mixed = request.process_group is not None and request.process_group.name() != "custom"
    if is_mixed and torch_release() < (2, 16):
        raise RuntimeError(
            "metaroce can share a group with another backend from torch 2.16 on; "
            'until then, give it its own with new_group(backend="metaroce")'
        )
    options, members = _options(pg_options), Members(request.global_ranks_in_group)
    timeout = request.timeout.total_seconds() if options.timeout is None else options.timeout
    world = Backend.of_world() if members.ranks else None
    if world is not None and pg_options is None:
        communicator = world.communicator.subgroup(members.ranks)
    else:
        # A subgroup that names only its planes must not lose the job's key.
        inherited = Options() if world is None else world.settings
        options = Options(
            planes=options.planes or inherited.planes,
            profiles=options.profiles or inherited.profiles,
            key_file=options.key_file or inherited.key_file,
            setup_timeout=timeout if options.setup_timeout is None else options.setup_timeout,
        )
        store, rank, size = _Store(request.store), request.group_rank, request.group_size
        try:
            communicator = Communicator.join_through(store, rank, size, options, host=store.host())
        except CommunicationError as error:
            raise members.translate(error) from None
    _futures.hear_ctrl_c()
    backend = Backend(communicator, options, members, timeout)
    return backend if is_mixed else Group(request.store, backend)


def _options(pg_options: object) -> Options:
    if pg_options is None:
        return Options()
    if isinstance(pg_options, Mapping):
        return Options(**pg_options)
    if not isinstance(pg_options, Options):
        kind = type(pg_options).__qualname__
        raise TypeError(f"pg_options must be metaroce.Options or a dict of its fields, not {kind}")
    return pg_options
