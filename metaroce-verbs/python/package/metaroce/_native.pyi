from collections.abc import Sequence
from typing import Literal, Protocol, Self, TypeAlias, final

from typing_extensions import Buffer

from . import Options

__all__ = [
    "CommunicationError",
    "Communicator",
    "Completions",
    "Handle",
    "Memory",
    "__version__",
    "close_all",
]
__version__: str

_Op: TypeAlias = Literal["sum", "average", "product", "min", "max", "and", "or", "xor"]
_Counts: TypeAlias = Sequence[int] | None
# The buffers of a list count as one, end to end.
_Data: TypeAlias = Buffer | Memory | Sequence[Buffer | Memory]

class _Store(Protocol):
    def set(self, key: str, value: bytes, /) -> object: ...
    def get(self, key: str, /) -> bytes | None: ...

class CommunicationError(RuntimeError):
    rank: int | None

@final
class Memory:
    def __new__(
        cls, address: int, count: int, dtype: str, itemsize: int, owner: object
    ) -> Self: ...

@final
class Handle:
    def wait(self, timeout: float | None = None) -> bool: ...
    def is_finished(self) -> bool: ...
    def abort(self) -> None: ...
    @property
    def source(self) -> int | None: ...
    @property
    def count(self) -> int | None: ...

@final
class Completions:
    def watch(self, handle: Handle, token: int) -> None: ...
    def put(self, token: int) -> None: ...
    def get(self) -> int: ...

@final
class Communicator:
    @staticmethod
    def join(options: Options | None = None) -> Communicator: ...
    @staticmethod
    def join_through(
        store: _Store,
        rank: int,
        size: int,
        options: Options | None = None,
        *,
        host: str | None = None,
    ) -> Communicator: ...
    @staticmethod
    def loopback(ranks: int, options: Options | None = None) -> list[Communicator]: ...
    def subgroup(self, ranks: Sequence[int]) -> Communicator: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def planes(self) -> list[str]: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...
    def _require_reduction(self, data: _Data, op: _Op) -> None: ...
    def all_reduce(
        self, data: _Data, op: _Op = "sum", *, block: bool = True, timeout: float | None = None
    ) -> Handle: ...
    def reduce(
        self,
        data: _Data,
        root: int,
        op: _Op = "sum",
        *,
        block: bool = True,
        timeout: float | None = None,
    ) -> Handle: ...
    def broadcast(
        self, data: _Data, root: int, *, block: bool = True, timeout: float | None = None
    ) -> Handle: ...
    def reduce_scatter(
        self,
        input: _Data,
        output: _Data,
        op: _Op = "sum",
        *,
        counts: _Counts = None,
        block: bool = True,
        timeout: float | None = None,
    ) -> Handle: ...
    def all_gather(
        self,
        input: _Data,
        output: _Data,
        *,
        counts: _Counts = None,
        block: bool = True,
        timeout: float | None = None,
    ) -> Handle: ...
    def gather(
        self,
        input: _Data,
        output: _Data | None,
        root: int,
        *,
        counts: _Counts = None,
        block: bool = True,
        timeout: float | None = None,
    ) -> Handle: ...
    def scatter(
        self,
        input: _Data | None,
        output: _Data,
        root: int,
        *,
        counts: _Counts = None,
        block: bool = True,
        timeout: float | None = None,
    ) -> Handle: ...
    def all_to_all(
        self,
        input: _Data,
        output: _Data,
        *,
        sent: _Counts = None,
        received: _Counts = None,
        block: bool = True,
        timeout: float | None = None,
    ) -> Handle: ...
    def barrier(self, *, block: bool = True, timeout: float | None = None) -> Handle: ...
    def send(
        self,
        data: _Data,
        to: int,
        tag: int = 0,
        *,
        block: bool = True,
        timeout: float | None = None,
    ) -> Handle: ...
    def receive(
        self,
        buffer: _Data,
        source: int | None = None,
        tag: int = 0,
        *,
        block: bool = True,
        timeout: float | None = None,
    ) -> Handle: ...

def close_all() -> None: ...
