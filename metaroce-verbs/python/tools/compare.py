"""Times metaroce beside Gloo, on two ranks that have a core each.

loopback   All-reduces on this host.
lab        A DDP step on the lab's four planes, of which Gloo is given all. Then the same training
           while a plane goes silent; it fails unless all runs reach the same parameters.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

BACKENDS = ["metaroce", "gloo"]
SIZES = {"8 bytes": (8, 1000), "1 MiB": (1 << 20, 100), "64 MiB": (64 << 20, 5)}
ROUNDS, WARM_UP = 5, 2


def median_ms(act: Callable[[], object], times: int) -> float:
    spans = []
    for _ in range(times):
        start = time.perf_counter()
        act()
        spans.append(time.perf_counter() - start)
    return 1000 * statistics.median(spans)


def run_rank(arguments: argparse.Namespace) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[arguments.rank % len(cores)]])
    # Only the ranks wait for torch to load.
    import torch
    import torch.distributed as dist
    from torch import nn

    torch.set_num_threads(1)
    rank, limit = arguments.rank, timedelta(minutes=1)
    dist.init_process_group("gloo", arguments.store, limit, world_size=2, rank=rank)
    groups: dict[str, Any] = {
        name: dist.new_group(backend=name, timeout=limit) for name in BACKENDS
    }

    def report(work: str, ours: float, theirs: float | None) -> None:
        peer = f"{theirs:.4g} ms | {ours / theirs:.2f}" if theirs else "|"
        if rank == 0:
            print(f"| {work} | {ours:.4g} ms | {peer} |", flush=True)

    def all_reduce(backend: str, size: int, times: int) -> float:
        tensor = torch.zeros(size // 4)
        return median_ms(lambda: dist.all_reduce(tensor, group=groups[backend]), times)

    def fault(condition: str) -> None:
        if rank == 0:
            subprocess.run([arguments.lab, "fault", "p0", condition], check=True)

    class Training:
        def __init__(self, backend: str, bucket_mb: int | None) -> None:
            torch.manual_seed(0)
            width = arguments.width
            layers = [it for _ in range(4) for it in [nn.Linear(width, width), nn.Tanh()]]
            self.model = nn.parallel.DistributedDataParallel(
                nn.Sequential(*layers), process_group=groups[backend], bucket_cap_mb=bucket_mb
            )
            self._optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
            self._data = torch.Generator().manual_seed(1 + rank)
            median_ms(self.step, WARM_UP)

        def step(self) -> None:
            self._optimizer.zero_grad()
            inputs = torch.randn(32, arguments.width, generator=self._data)
            self.model(inputs).square().mean().backward()
            self._optimizer.step()

        def parameters(self) -> torch.Tensor:
            return nn.utils.parameters_to_vector(self.model.parameters())

    def go_silent(_: object) -> None:
        once.remove()
        fault("silent")

    if rank == 0:
        print("| Work | metaroce | Gloo | Ratio |\n|---|--:|--:|--:|")
    if arguments.place == "loopback":
        for name, size in SIZES.items():
            rounds = [[all_reduce(it, *size) for it in BACKENDS] for _ in range(ROUNDS)]
            report(f"All-reduce, {name}", *map(statistics.median, zip(*rounds, strict=True)))
    else:
        results = []
        for work, bucket_mb in [("DDP step", None), ("With a bucket for each layer", 1)]:
            # The backends take turns, so that a slow spell of the machine strikes both.
            pair = [Training(backend, bucket_mb) for backend in BACKENDS]
            rounds = [[median_ms(it.step, 1) for it in pair] for _ in range(arguments.steps)]
            report(work, *map(statistics.median, zip(*rounds, strict=True)))
            results += [it.parameters() for it in pair]
        cut = Training("metaroce", None)
        # The first layer's gradient is the last, so the others are then on the wire.
        once = next(cut.model.parameters()).register_hook(go_silent)
        report("With a plane silent", median_ms(cut.step, arguments.steps), None)
        fault("heal")
        if not all(torch.equal(parameters, cut.parameters()) for parameters in results):
            sys.exit("the runs have reached different parameters")
        if rank == 0:
            print(f"\nAll runs have reached the same {len(results[0]):,} parameters.")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("place", choices=["loopback", "lab"])
    parser.add_argument("--lab", default="target/release/metaroce-lab", help="the lab's program")
    parser.add_argument("--width", type=int, default=2048, help="of each of four square layers")
    parser.add_argument("--steps", type=int, default=11, help="that are timed")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    this, in_lab = [sys.executable, *sys.argv], arguments.place == "lab"
    if arguments.store is None:
        os.environ["GLOO_SOCKET_IFNAME"] = "p0,p1,p2,p3" if in_lab else "lo"
        lab = [arguments.lab, "run", "--hosts", "2", "--planes", "4", "--"] if in_lab else []
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(subprocess.call([*lab, *this, "--rank=0", f"--store=file://{folder}/store"]))
    if arguments.rank == 1:
        return run_rank(arguments)
    elsewhere = [arguments.lab, "on", "h1"] if in_lab else []
    with subprocess.Popen([*elsewhere, *this, "--rank=1"]) as other:
        run_rank(arguments)
    sys.exit(other.returncode)


if __name__ == "__main__":
    main()
