"""Runs torch's own `distributed_test`, from the installed torch, on three ranks.

    pip install expecttest
    python metaroce-verbs/python/tools/torch_suite.py [unittest's arguments]

BACKEND=gloo runs it on Gloo instead.
"""

import importlib
import multiprocessing
import os
import unittest

backend = os.environ.setdefault("BACKEND", "metaroce")
os.environ.setdefault("WORLD_SIZE", "3")
os.environ.setdefault("OMP_NUM_THREADS", "1")

# The suite reads all this as it is imported.
common = importlib.import_module("torch.testing._internal.common_distributed")
for feature in ["ddp", "subgroup", "plugin"]:
    common.DistTestCases.backend_feature[feature].add(backend)
suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")


class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):  # type: ignore[misc, name-defined]
    def setUp(self) -> None:
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)


if __name__ == "__main__":
    unittest.main()
