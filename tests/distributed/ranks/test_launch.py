"""The launcher returns rank 0's result or the first error, and leaves no process behind."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from nemo_logprobs.distributed import launch


@pytest.fixture(autouse=True)
def outside_torchrun(monkeypatch):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"):
        monkeypatch.delenv(name, raising=False)


def describe(device, number):
    total = torch.tensor(number + dist.get_rank(), device=device)
    dist.all_reduce(total)
    return dist.get_rank(), total.cpu(), torch.get_num_threads()


class UnpicklableError(ValueError):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def note_pid(folder):
    Path(folder, f"{os.getpid()}.pid").touch()


def fail_on_rank_1(device, folder, how):
    note_pid(folder)
    dist.barrier()
    if dist.get_rank() == 1:
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise IndexError("the cause") if how == "raises" else UnpicklableError("this", "that")
    dist.barrier()


def hang(device, folder):
    child = subprocess.Popen(["sleep", "600"])
    Path(folder, f"{child.pid}.pid").touch()
    note_pid(folder)
    child.wait()


def running(folder):
    pids = ",".join(path.stem for path in folder.glob("*.pid"))
    states = subprocess.run(["ps", "-o", "stat=", "-p", pids], capture_output=True, text=True).stdout
    return sum(not state.startswith("Z") for state in states.split())


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_result_and_threads():
    result = launch.run(describe, 10, ranks=2)
    assert result == (0, 21, max(len(os.sched_getaffinity(0)) // 2, 1))


@pytest.mark.gpu
def test_nccl():
    assert launch.run(describe, 10, ranks=1, device="cuda")[:2] == (0, 10)


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("raises", IndexError, "^the cause$"),
        ("unpicklable", ValueError, "^UnpicklableError: this and that$"),
        ("killed", ChildProcessError, "Rank 1 was ended by signal 9"),
    ],
)
@pytest.mark.slow
@pytest.mark.sample(0, total=2)
def test_one_failure_ends_every_rank(tmp_path, how, kind, message):
    with pytest.raises(kind, match=message) as caught:
        launch.run(fail_on_rank_1, tmp_path, how, ranks=2)
    assert how == "killed" or "fail_on_rank_1" in str(caught.value.__cause__)
    assert len(list(tmp_path.glob("*.pid"))) == 2 and not running(tmp_path)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name)
@pytest.mark.slow
@pytest.mark.sample(0, total=2)
def test_nothing_outlives_the_parent(tmp_path, ending):
    command, env = [sys.executable, __file__, "hang", tmp_path], {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as parent:
        try:
            wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 4, 120)
            assert running(tmp_path) == 4
        finally:
            parent.send_signal(ending)
    wait_until(lambda: not running(tmp_path), 5)
    assert not list(tmp_path.glob("nemo-logprobs-*"))


@pytest.mark.slow
def test_joins_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, *rendezvous, __file__, "join"], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.split()) == ["21", "41", "None", "None"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 3}, "3 ranks were asked for, but torchrun started 2"),
        ({"ranks": 0}, "ranks is 0"),
        ({"ranks": 2, "threads": 0}, "threads is 0"),
        ({"ranks": 2, "device": "tpu"}, "'cpu' or 'cuda'"),
        ({"ranks": None, "device": "cuda"}, "999 needed"),
    ],
)
def test_refusals(monkeypatch, options, message):
    torchrun = {
        "RANK": 0,
        "LOCAL_RANK": 0,
        "WORLD_SIZE": 2,
        "LOCAL_WORLD_SIZE": 999,
        "MASTER_ADDR": "127.0.0.1",
    }
    for name, value in torchrun.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(ValueError, match=message):
        launch.run(describe, 0, **options)


if __name__ == "__main__":
    if sys.argv[1] == "hang":
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
        launch.run(hang, sys.argv[2], ranks=2)
    else:
        for number, ranks in ((10, None), (20, 2)):
            result = launch.run(describe, number, ranks=ranks)
            os.write(1, f"{result and int(result[1])}\n".encode())
