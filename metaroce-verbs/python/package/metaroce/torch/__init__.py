"""The backend of `torch.distributed`. Torch finds `register` through an entry point.

| Module     | Is                                                       |
|------------|----------------------------------------------------------|
| `_setup`   | How a group comes by its communicator                    |
| `_group`   | The process group, which passes calls on to the backend  |
| `_backend` | Torch's collectives, as ours                             |
| `_sparse`  | The sum of sparse tensors                                |
| `_tensors` | Tensors as memory                                        |
| `_work`    | Calls that are under way                                 |
| `_futures` | The threads that finish futures                          |
"""

import torch.distributed as dist

import _metaroce_autoload as autoload

__all__ = ["register"]


def register() -> None:
    """Makes "metaroce" a backend."""
    if autoload.torch_release() < autoload.OLDEST_TORCH:
        autoload.refuse()
    from ._setup import create

    dist.Backend.register_backend("metaroce", create, extended_api=True, devices=["cpu"])
