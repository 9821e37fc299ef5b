"""Starting, ending and starting again."""

import os
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import metaroce
from ranks import FORK, LIMIT, forks, job, still_works

REPOSITORY = Path(__file__).parents[3]


def run(*command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=LIMIT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def planes(group=None):
    return dist.get_backend_impl(group).communicator.planes


def test_torchrun_recovers_from_a_dead_rank_and_trains_the_example(tmp_path):
    (tmp_path / "crash.py").write_text(f"""
import os, runpy, sys, torch, torch.distributed as dist
assert "metaroce" not in sys.modules
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    dist.init_process_group("metaroce")
    os._exit(9) if dist.get_rank() == 1 else dist.barrier()
runpy.run_path({str(REPOSITORY / "examples/train.py")!r})
""")
    torchrun = "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    ranks = "--local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 1 crash.py"
    output = run(sys.executable, *torchrun.split(), *ranks.split(), folder=tmp_path)
    losses = [float(it) for it in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 6 and losses[-1] < losses[0] / 20


def test_training_across_two_hosts_reaches_the_same_parameters_when_a_plane_is_cut(tmp_path):
    compare = REPOSITORY / "metaroce-verbs/python/tools/compare.py"
    small = ["--width=256", "--steps=3", f"--lab={REPOSITORY}/target/debug/metaroce-lab"]
    output = run(sys.executable, compare, "lab", *small, folder=tmp_path)
    assert "the same 263,168 parameters" in output


def test_a_group_is_destroyed_and_made_again_on_one_store_and_leaks_nothing(tmp_path):
    def work(rank):
        store, before = dist.FileStore(str(tmp_path / "store")), udp_sockets()
        for _ in range(3):
            dist.init_process_group("metaroce", store=store, rank=rank, world_size=2)
            still_works(dist.new_group())
            assert udp_sockets() > before
            dist.all_reduce(unwatched := torch.ones(50_000), async_op=True)
            dist.destroy_process_group()
            assert unwatched.eq(2).all()
            assert udp_sockets() == before
        return True

    def udp_sockets():
        return sum(map(is_udp, Path("/proc/self/fd").iterdir()))

    def is_udp(descriptor):
        try:
            return os.getxattr(descriptor, "system.sockprotoname").startswith(b"UDP")
        except OSError:
            return False

    assert forks(work, 2) == [True, True]


def test_a_group_is_made_again_while_a_forked_child_holds_the_sockets_of_the_last(tmp_path):
    def work(rank):
        store = dist.FileStore(str(tmp_path / "store"))
        for _ in range(3):
            dist.init_process_group("metaroce", store=store, rank=rank, world_size=2)
            dist.all_reduce(torch.ones(1 << 18))
            FORK.Process(target=is_done.wait, args=[LIMIT]).start()
            dist.destroy_process_group()
        return True

    is_done = FORK.Event()
    try:
        assert forks(work, 2) == [True, True]
    finally:
        is_done.set()


def test_calls_get_time_to_end_when_a_process_exits_without_destroying_its_group(tmp_path):
    program = """
import os, sys, time, torch, torch.distributed as dist
(reader, writer), child = os.pipe(), os.fork()
dist.init_process_group("metaroce", store=dist.FileStore("store"), rank=min(child, 1), world_size=2)
message, total = torch.full([20_000], 0 if child else 5), torch.ones(1)
if not child:
    dist.isend(message, 1)
    dist.all_reduce(total, async_op=True)
    os.write(writer, b".")
    sys.exit()
os.read(reader, 1)
time.sleep(0.1)
dist.recv(message, 0)
dist.all_reduce(total)
print(message.sum().item(), total.item(), os.wait()[1])
"""
    assert run(sys.executable, "-c", program, folder=tmp_path) == "100000 2.0 0\n"


def test_a_subgroup_has_the_times_of_the_job_unless_it_is_given_its_own():
    def work(rank):
        groups = [
            None,
            dist.new_group(),
            dist.new_group(pg_options={"planes": "127.0.0.7"}),
            dist.new_group(timeout=timedelta(seconds=50)),
            dist.new_group(timeout=timedelta(seconds=50), pg_options={"timeout": 40}),
        ]
        timeouts = [dist.get_backend_impl(it).options._timeout.seconds for it in groups]
        assert timeouts == [70, 70, 70, 50, 40]
        assert dist.get_backend_impl(groups[2]).settings.setup_timeout == 80

    job(work, size=2, pg_options={"timeout": 70, "setup_timeout": 80})


def test_planes_come_from_the_options_or_the_environment(monkeypatch):
    def work(rank):
        options = metaroce.Options(planes="127.0.0.7")
        groups = [None, dist.new_group(), dist.new_group(pg_options=options)]
        list(map(still_works, groups))
        return list(map(planes, groups))

    monkeypatch.setenv("METAROCE_PLANES", "127.0.0.5")
    assert job(work, size=2) == [[["127.0.0.5"], ["127.0.0.5"], ["127.0.0.7"]]] * 2
    two = ["127.0.0.2", "127.0.0.3"]
    assert job(work, size=2, pg_options={"planes": two}) == [[two, two, ["127.0.0.7"]]] * 2


def test_a_key_is_used_by_subgroups_too_and_a_rank_with_another_is_named(tmp_path):
    def key(name):
        path = tmp_path / name
        path.touch(0o600)
        path.write_text(os.urandom(32).hex() + "\n")
        return path

    def work(rank):
        still_works()
        # Only if rank 0 has inherited the key do the two agree.
        still_works(dist.new_group(pg_options={"key_file": ours} if rank else {}))
        with pytest.raises(dist.DistBackendError, match=f"rank {1 - rank} .*key"):
            dist.new_group(pg_options={"key_file": theirs if rank else ours})

    ours, theirs = key("ours"), key("theirs")
    job(work, size=2, pg_options={"key_file": ours})


def test_with_no_planes_a_rank_takes_the_address_that_leads_to_the_store():
    def work(rank):
        dist.init_process_group("metaroce", "tcp://[::1]:0", rank=0, world_size=1)
        return planes()

    assert forks(work, 1) == [["::1"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"planes": "nowhere0"}, "nowhere0"),
        ({"profiles": "/no/such.toml"}, "/no/such.toml"),
        ({"key_file": "/no/such.key"}, "/no/such.key"),
        ({"plane": "lo"}, "plane"),
        (7, "must be metaroce.Options"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(AssertionError, match=f"(Value|Type)Error: .*{message}"):
        job(print, size=1, pg_options=options)


def test_a_group_of_ours_within_a_job_of_gloo():
    def work(rank):
        group = dist.new_group([0, 2], backend="metaroce")
        if rank != 1:
            still_works(group)

    job(work, backend="gloo")


def test_a_group_is_shared_with_another_backend_or_that_is_refused():
    def work(rank):
        assert {it.type for it in dist.group.WORLD._device_types} == {"cpu", "cuda"}
        still_works(dist.new_group())
        if rank == 0:
            assert dist.recv(torch.ones(1)) == 1
        else:
            dist.send(torch.ones(1), 0)

    if torch.__version__ >= "2.16":
        job(work, size=2, backend="cpu:metaroce,cuda:gloo")
    else:
        with pytest.raises(AssertionError, match="share a group with another backend"):
            job(work, size=2, backend="cpu:metaroce,cuda:gloo")


@pytest.mark.parametrize("backends", ["cpu:metaroce,cuda:other", "cuda:other,cpu:metaroce"])
def test_a_group_is_never_shared_with_another_plugin(backends):
    def other(store, rank, size, timeout):
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    def work(rank):
        dist.Backend.register_backend("other", other, devices=["cuda"])
        with pytest.raises(RuntimeError, match="cannot share a group with the plugin other"):
            dist.init_process_group(backends, store=dist.HashStore(), rank=0, world_size=1)
        return True

    assert forks(work, 1) == [True]


def test_an_old_torch_gets_a_clear_message():
    def work(rank):
        torch.__version__ = "2.8.0+cpu"
        torch._import_device_backends()  # as `import torch` does
        with pytest.raises(RuntimeError, match=r"needs torch 2\.14 or later, but this is 2\.8\.0"):
            dist.init_process_group("metaroce", store=dist.HashStore(), rank=0, world_size=1)
        return True

    assert forks(work, 1) == [True]
