"""The sum of sparse tensors, such as the gradients of an embedding."""

import torch
from torch import Tensor

from .. import Communicator
from ._tensors import Loan


def sum_sparse(ranks: Communicator, tensor: Tensor, timeout: float) -> None:
    """Every rank gathers all entries, and so adds them up in the same order."""
    own = tensor.detach().coalesce()

    def gather(share: Tensor, rows: list[int]) -> Tensor:
        whole, loan = share.new_empty([sum(rows), *share.shape[1:]]), Loan()
        counts = [count * share.shape[1:].numel() for count in rows]
        ranks.all_gather(loan.read([share]), loan.write([whole]), counts=counts, timeout=timeout)
        return whole

    header = torch.tensor([[own._nnz(), own.sparse_dim(), *own.shape]], device="cpu")
    headers = gather(header, [1] * ranks.size).tolist()
    for rank, (_, *form) in enumerate(headers):
        if form != headers[0][1:]:
            raise ValueError(
                f"the sparse tensor of rank {rank} has another shape than that of rank 0"
            )
    entries = [count for count, *_ in headers]
    indices, values = gather(own.indices().t(), entries).t(), gather(own.values(), entries)
    total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True)
    with torch.no_grad():
        tensor.copy_(total.coalesce())
