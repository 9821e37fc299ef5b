"""Trains a small model on all ranks.

pip install torch numpy ./metaroce-verbs/python
torchrun --nproc-per-node 2 examples/train.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("metaroce")  # where "gloo" was
rank = dist.get_rank()

torch.manual_seed(rank)
model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

for step in range(101):
    inputs = torch.randn(64, 8)  # each rank has data of its own
    loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()  # averages the gradients over the ranks
    optimizer.step()
    if rank == 0 and step % 20 == 0:
        print(f"step {step:3}: loss {loss.item():.4f}")

dist.destroy_process_group()
