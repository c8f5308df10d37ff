import importlib.util
import os
import sys

import pytest

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0")
os.environ.update(OMP_NUM_THREADS="1")  # a pool of threads would not survive the fork of the ranks
os.environ.update(TORCH_COMPILE_DISABLE="1")  # verl compiles parts of its entropy, which takes minutes
sys.modules["vllm"] = None  # or verl would take the folder tests/vllm for it
sys.modules["numba"] = None  # the torch backend, so that the forked ranks have nothing to compile
importlib.import_module("verl_on_cpu")  # before verl's engines look for a device

IS_0_9 = importlib.util.find_spec("verl.trainer.ppo.ray_trainer") is not None
collect_ignore = ["test_verl_0_10.py" if IS_0_9 else "test_verl_0_9.py"]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from verl_runs import checkpoint

    return checkpoint(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@pytest.fixture
def one_rank(tmp_path):
    from verl_on_cpu import process_group

    with process_group(tmp_path):
        yield
