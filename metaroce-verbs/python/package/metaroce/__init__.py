"""Collectives for NumPy arrays and other buffers, over Meta-RoCE.

    with metaroce.Communicator.join() as ranks:
        ranks.all_reduce(gradients, "average")

PyTorch needs no import: `torch.distributed.init_process_group("metaroce")` finds the backend.
"""

import atexit
import dataclasses
import os
from collections.abc import Sequence

from . import _native
from ._native import CommunicationError, Communicator, Handle, __version__

__all__ = ["CommunicationError", "Communicator", "Handle", "Options", "__version__"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """A rank's settings, also for torch's `pg_options`. What is None comes from the environment.

    Under torch, the two times come from the group's `timeout` instead.
    """

    planes: str | Sequence[str] | None = None
    """Local addresses or interface names, one for each plane: `METAROCE_PLANES`."""
    profiles: str | os.PathLike[str] | None = None
    """A profile file: `METAROCE_PROFILES`."""
    key_file: str | os.PathLike[str] | None = None
    """The key that encrypts all traffic, from `metaroce keygen`: `METAROCE_KEY_FILE`."""
    timeout: float | None = None
    """The seconds that a call waits for a rank that is alive: `METAROCE_COLLECTIVE_TIMEOUT`."""
    setup_timeout: float | None = None
    """The seconds to wait for all ranks to arrive: `METAROCE_SETUP_TIMEOUT`."""


atexit.register(_native.close_all)
