"""Tensors as memory."""

import functools
from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from .._native import Memory

_T = TypeVar("_T")


class Loan:
    """The memory of one call's tensors: their own where that is contiguous, and else a copy."""

    __slots__ = ("_copies",)

    def __init__(self) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []

    def read(self, tensors: Iterable[Tensor]) -> list[Memory]:
        return [_memory(tensor if _is_plain(tensor) else _copy(tensor)) for tensor in tensors]

    def write(self, tensors: Iterable[Tensor]) -> list[Memory]:
        return [
            _memory(tensor if _is_plain(tensor) else self._stand_in(tensor)) for tensor in tensors
        ]

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if any(
            stride == 0 and size > 1
            for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
        ):
            raise ValueError("an expanded tensor has no room for a result: clone it first")
        copy = _copy(tensor)
        # An alias keeps this shape and storage, even if the tensor is given others.
        self._copies.append((tensor.detach(), copy))
        return copy

    def give_back(self) -> None:
        """Brings the results to the tensors that were copied."""
        while self._copies:
            tensor, copy = self._copies[-1]
            _require_storage(tensor)
            # Only in this mode may any thread write to any tensor, whatever mode that was made in.
            with torch.inference_mode():
                tensor.copy_(copy)
            self._copies.pop()


def only(tensors: Sequence[_T]) -> _T:
    if len(tensors) != 1:
        raise ValueError(f"this call takes one tensor from each rank, not {len(tensors)}")
    return tensors[0]


def require_cpu(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        raise ValueError(
            f"the metaroce backend takes only CPU tensors, but this one is on {tensor.device}. "
            'For GPU tensors use the "nccl" backend; `metaroce run` can carry its traffic'
        )


def _is_plain(tensor: Tensor) -> bool:
    """Whether its memory is its values, in order."""
    require_cpu(tensor)
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ValueError("this call takes only dense tensors that are not quantized or nested")
    return (
        tensor.is_contiguous()
        and not _is_wrapper(tensor)
        and not (tensor.is_conj() or tensor.is_neg())
        and tensor.data_ptr() % tensor.itemsize == 0
    )


def _is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a subclass that keeps its values elsewhere."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _require_storage(tensor: Tensor) -> None:
    """FSDP frees the storage of tensors that live on, and torch's `copy_` would crash on those."""
    if tensor.numel() == 0 or _is_wrapper(tensor):
        return
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in steps)
    if tensor.untyped_storage().nbytes() < (int(tensor.storage_offset()) + span) * tensor.itemsize:
        raise ValueError("the storage of this tensor has been freed or shrunk")


def _copy(tensor: Tensor) -> Tensor:
    _require_storage(tensor)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


@functools.cache
def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _memory(tensor: Tensor) -> Memory:
    _require_storage(tensor)
    # The storage is what must last: a tensor can be given another.
    owner = tensor.untyped_storage()
    return Memory(tensor.data_ptr(), tensor.numel(), _name(tensor.dtype), tensor.itemsize, owner)
