"""The manual's programs, started by its own command line."""

import os
import re
import subprocess
import sys
from pathlib import Path

from ranks import LIMIT

REPOSITORY = Path(__file__).parents[3]


def blocks(page: str, language: str) -> list[str]:
    return re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / page).read_text(), re.S | re.M)


def test_the_programs_of_the_manual_run_on_two_hosts(tmp_path: Path) -> None:
    def for_the_lab(text: str) -> str:
        return text.replace("eth1", "p0").replace("eth2", "p1").replace(" head ", " h0 ")

    # Torch takes seconds to load, so one pair of processes runs them all.
    pages = ["docs/pytorch.md", "metaroce-verbs/python/README.md"]
    programs = [for_the_lab(it) for page in pages for it in blocks(page, "python")]
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/train.py").write_text(f"""
import torch.distributed as dist
for program in {programs!r}:
    exec(program, {{}})
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    print("ran a program", flush=True)
""")
    (command,) = [for_the_lab(it) for it in blocks(pages[0], "sh") if "--nnodes 2" in it]
    both = 'metaroce-lab on h1 sh -c "$0" & sh -c "$0" && wait $!'
    lab = [REPOSITORY / "target/debug/metaroce-lab", "run", "--hosts=2", "--planes=2", "--"]
    done = subprocess.run(
        [*lab, "sh", "-c", both, command],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        timeout=LIMIT,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("ran a program") == 2 * len(programs) > 0
