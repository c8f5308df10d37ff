"""One live SGLang server for the session, on loopback. `scripts/test.sh --host sglang` installs it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import executor
import pytest

from nemo_logprobs.rollouts import ServerEngine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 49152
PATIENCE = 900  # seconds
FLAGS = [
    *(f"--model-path={MODEL}", "--served-model-name=policy", "--dtype=float32", "--context-length=256"),
    *("--device=cpu", "--attention-backend=torch_native", "--grammar-backend=none", "--host=127.0.0.1"),
    *("--max-total-tokens=2048", "--disable-overlap-schedule", "--skip-server-warmup", "--sleep-on-idle"),
    f"--sampling-mask-max-tokens={VOCAB}",  # a top_k of all the tokens then brings top-p's own sets
]
ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
}


class Server(NamedTuple):
    url: str
    folder: Path  # see sglang_on_cpu.py
    client: ServerEngine


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    folder = tmp_path_factory.mktemp("sglang")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    places = {
        "SGLANG_CACHE_DIR": str(folder),
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store",
    }
    # With the tests' Triton driver, SGLang would look for a GPU.
    path = [entry for entry in os.environ["PYTHONPATH"].split(os.pathsep) if entry not in executor.PATHS]
    places["PYTHONPATH"] = os.pathsep.join(path)
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("sglang_on_cpu.py"), folder, f"--port={port}", *FLAGS],
            env=os.environ | ENVIRONMENT | places,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + PATIENCE
        while "ready to roll" not in (said := (folder / "log").read_text()):
            assert process.poll() is None and time.monotonic() < deadline, f"No server: {said[-4000:]}"
            time.sleep(0.2)
        with ServerEngine(url := f"http://127.0.0.1:{port}") as client:
            yield Server(url, folder, client)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print((folder / "log").read_text()[-4000:], file=sys.stderr)
