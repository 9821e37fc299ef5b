"""Gives an old torch something to say when it is asked for metaroce.

Every `import torch` runs this, so it stands outside the package and loads none of it.
"""

import sys
from typing import NoReturn

OLDEST_TORCH = (2, 14)


def torch_release() -> tuple[int, ...]:
    return tuple(int(number) for number in sys.modules["torch"].__version__.split(".")[:2])


def refuse(*_arguments: object) -> NoReturn:
    oldest, found = ".".join(map(str, OLDEST_TORCH)), sys.modules["torch"].__version__
    raise RuntimeError(f"the metaroce backend needs torch {oldest} or later, but this is {found}")


def refuse_old_torch() -> None:
    """Such a torch does not look for backends, and would call ours unknown."""
    if torch_release() < OLDEST_TORCH:
        import torch.distributed as dist

        if dist.is_available():
            dist.Backend.register_backend("metaroce", refuse, devices=["cpu"])
