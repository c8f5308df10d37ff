"""TRL beside a real vLLM, colocated and as a server. `scripts/test.sh --host trl-vllm` runs these."""

import contextlib
import json
import os
import socket
import sys
import time
from pathlib import Path

import pytest
from trl_runs import FILTERS, VLLM, checkpoint

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[1] / "vllm"))
import launch  # noqa: E402

pytestmark = pytest.mark.vllm


@pytest.fixture
def model(tmp_path):
    """vLLM's attention needs heads of 32 units."""
    penalised = {"do_sample": True, "presence_penalty": 1.5}
    return checkpoint(tmp_path / "model", generation=penalised, hidden_size=64, std=0.2)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    path = [os.environ["PYTHONPATH"], str(launch.HERE), launch.ENVIRONMENT["PYTHONPATH"]]
    ours = {"PYTHONPATH": os.pathsep.join(path), "VLLM_SERVER_DEV_MODE": "1", "VLLM_API_KEY": ""}
    ours |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    monkeypatch.setattr(launch, "ENVIRONMENT", launch.ENVIRONMENT | ours)


def errors(model, folder, *runs):
    with launch.started("v1", folder, HERE / "beside_vllm.py", model, folder, json.dumps(runs)) as trainer:
        assert trainer.wait(launch.PATIENCE) == 0
    found = json.loads((folder / "errors.json").read_text())
    print(found)
    return found


@contextlib.contextmanager
def serving(model, folder, *flags):
    """A server, as the settings that reach it."""
    port = free_port()
    command = ["serve", model, "--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--enforce-eager"]
    with launch.started("v1", folder, "cpu_v1.py", *command, "--block-size=32", *flags) as server:
        deadline = time.monotonic() + launch.PATIENCE
        while not (folder / "log").read_text().count("Application startup complete"):
            assert server.poll() is None and time.monotonic() < deadline, "the server did not start"
            time.sleep(0.5)
        yield VLLM | {"vllm_server_base_url": f"http://127.0.0.1:{port}", "max_steps": 1}


def test_a_colocated_engine_over_three_steps(model, tmp_path):
    """It gets the weights at each step. Stock TRL is right only with the engine's kept sets."""
    settings = VLLM | FILTERS | {"vllm_mode": "colocate", "max_steps": 3, "learning_rate": 0.2}
    found, replayed = errors(model, tmp_path / "trainer", settings, settings | {"replays": True})
    assert found["ours"] < 1e-3 and found["stock"] > 0.05
    assert found["ours_kl"] > 1e-4  # the weights did move
    assert replayed["ours"] < 1e-3 and replayed["stock"] < 1e-3


def test_a_server_with_processed_logprobs(model, tmp_path):
    with serving(model, tmp_path / "server", "--logprobs-mode=processed_logprobs") as server:
        no_penalty = {"generation_kwargs": {"presence_penalty": 0.0}}
        found = errors(model, tmp_path / "trainer", server | FILTERS | no_penalty, server | FILTERS)
    assert all(run["ours"] < 1e-3 and run["stock"] > 0.05 for run in found)
    assert found[1]["stock"] > 2 * found[0]["stock"]  # the server applied the checkpoint's penalty


def test_a_plain_server(tmp_path):
    model = checkpoint(tmp_path / "plain", hidden_size=64, std=0.2)
    with serving(model, tmp_path / "server") as server:
        unfiltered, filtered = errors(model, tmp_path / "trainer", server | {"top_k": 0}, server | FILTERS)
    assert unfiltered["ours"] < 1e-3
    assert filtered["ours"] < 1e-3 and filtered["stock"] > 0.05
