"""Start a script in one of the environments that install.sh makes."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PATIENCE = 900  # seconds
KEY = "key-for-this-test"

ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(map(str, [ROOT, HERE.parent])),
    "OMP_NUM_THREADS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "all",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_API_KEY": KEY,
}
OF_KIND = {"v0": {"VLLM_USE_V1": "0"}, "v1": {"VLLM_TARGET_DEVICE": "cpu", "TORCHDYNAMO_DISABLE": "1"}}


@contextlib.contextmanager
def started(kind, folder, script, *arguments):
    """A script in that vLLM's environment, which ends with the block, as do its children."""
    folder.mkdir()
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(
            [ROOT / f".venv-vllm/{kind}/bin/python", HERE / script, *arguments],
            env=os.environ | ENVIRONMENT | OF_KIND[kind],
            cwd=folder,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print((folder / "log").read_text()[-4000:], file=sys.stderr)
