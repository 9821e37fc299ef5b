"""What is built on the collectives."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

from ranks import job, same, still_works


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 200), nn.Tanh(), nn.Linear(200, 200), nn.Linear(200, 4))


def batch(step, rank):
    return torch.randn(8, 16, generator=torch.Generator().manual_seed(10 * step + rank))


def train(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        model(inputs(step)).square().mean().backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def serially(ranks):
    return train(network(), lambda step: torch.cat([batch(step, it) for it in range(ranks)]))


def plain(rank):
    return train(DDP(network(), bucket_cap_mb=0.05), lambda step: batch(step, rank))


def with_unused_parameters(rank):
    model = network()
    model.spare = nn.Parameter(torch.ones(3))
    model = DDP(model, find_unused_parameters=True, gradient_as_bucket_view=True)
    return train(model, lambda step: batch(step, rank))


def in_halves(rank):
    model = DDP(network())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return train(model, lambda step: batch(step, rank))


def with_power_sgd(rank):
    model = DDP(network())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(model, lambda step: batch(step, rank))


def with_sparse_gradients(rank):
    torch.manual_seed(0)
    model = DDP(nn.Sequential(nn.Embedding(20, 16, sparse=True), network()))
    return train(model, lambda step: torch.tensor([step, 5 + rank, 9]))


@pytest.mark.parametrize(
    "work", [plain, with_unused_parameters, in_halves, with_power_sgd, with_sparse_gradients]
)
def test_ddp_gives_the_bits_that_gloo_does(work):
    same(job(work, size=2), job(work, size=2, backend="gloo"))


def test_ddp_with_uneven_inputs_from_forked_workers():
    def work(rank):
        model = DDP(network(), bucket_cap_mb=0.05)
        # The workers are forked, and end, while a call is under way.
        pending = dist.irecv(torch.zeros(1), 1 - rank)
        loader = DataLoader(
            torch.ones(4 + 4 * rank, 16), 2, num_workers=2, multiprocessing_context="fork"
        )
        for _ in range(2):
            with model.join():
                for inputs in loader:
                    model(inputs).sum().backward()
        dist.send(torch.zeros(1), 1 - rank)
        pending.wait()
        still_works()

    job(work, size=2)


def test_fsdp2_trains_and_its_checkpoint_loads_on_fewer_ranks(tmp_path):
    def sharded(mesh):
        model = network()
        for module in [model[0], model[2], model]:
            fully_shard(module, mesh=mesh)
        return model

    def save(rank):
        model = sharded(init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards")))
        found = [it.full_tensor() for it in train(model, lambda step: batch(step, rank))]
        torch.testing.assert_close(found, serially(4))
        checkpoint.async_save(model.state_dict(), checkpoint_id=tmp_path / "later").result()
        checkpoint.save(model.state_dict(), checkpoint_id=tmp_path / "now")
        return found

    def load(rank):
        state = sharded(init_device_mesh("cpu", (3,))).state_dict()
        checkpoint.load(state, checkpoint_id=tmp_path / "now")
        return [it.full_tensor() for it in state.values()]

    same(job(save, size=4)[0], job(load)[0])


def test_dtensors_are_redistributed():
    def work(rank):
        mesh, whole = init_device_mesh("cpu", (3,)), torch.arange(56.0).reshape(7, 8)
        rows = distribute_tensor(whole, mesh, [Shard(0)])
        columns = rows.redistribute(mesh, [Shard(1)])
        same(columns.to_local() + 0, whole.chunk(3, dim=1)[rank])
        product = columns @ distribute_tensor(whole.t(), mesh, [Shard(0)])
        same(product.redistribute(mesh, [Replicate()]).to_local() + 0, whole @ whole.t())

    job(work)


def test_a_pipeline_gives_the_gradients_of_one_process():
    def work(rank):
        inputs, target, whole = batch(0, 0), torch.ones(8, 4), network()
        nn.functional.mse_loss(whole(inputs), target).backward()
        layers = slice(2 * rank, 2 * rank + 2)
        stage = PipelineStage(part := network()[layers], rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 4, loss_fn=nn.functional.mse_loss)
        schedule.step(inputs) if rank == 0 else schedule.step(target=target)
        for found, due in zip(part.parameters(), whole[layers].parameters(), strict=True):
            torch.testing.assert_close(found.grad, due.grad)

    job(work, size=2)
