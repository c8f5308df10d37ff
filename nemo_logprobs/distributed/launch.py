"""Run one function on several ranks of this machine, or on the ranks that torchrun started.

`torch.multiprocessing.spawn` won't do. It runs the caller's script again in every rank, and `check_parity`
may be called from any script. It raises a rank's error as text, so bad input can't be told from a crash. And
if the parent is killed it only sends SIGINT, which a rank that waits in a collective never acts on.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.spawn
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[3:]; from nemo_logprobs.distributed.launch import _serve; _serve()"
)
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_EXIT_SECONDS = 10


class RankTraceback(Exception):
    """The `__cause__` of an error from a rank: where in that rank it was raised."""


def is_rank() -> bool:
    """Whether torchrun started this process, or another launcher that sets the same variables."""
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def run(
    worker: Callable[..., T],
    *args: Any,
    ranks: int | None,
    device: str = "cpu",
    threads: int | None = None,
) -> T | None:
    """Call `worker(device, *args)` on every rank, with the default process group initialised.

    An error on any rank ends them all, and is raised here. No rank outlives this process, however it ends.

    Args:
        worker: A module-level function. It, its arguments and rank 0's result must pickle.
        ranks: How many fresh interpreters to start. None means one, or under torchrun all of its ranks.
        device: "cpu" (gloo), or "cuda" (NCCL, with one GPU for each rank).
        threads: For each rank. By default the ranks divide the available cores.

    Returns:
        Rank 0's result. Under torchrun the other ranks get None.
    """
    if device not in ("cpu", "cuda"):
        raise ValueError(f"The device is {device!r}. It must be 'cpu' or 'cuda'.")
    for name, count in (("ranks", ranks), ("threads", threads)):
        if count is not None and count < 1:
            raise ValueError(f"The number of {name} is {count}. It must be at least 1.")
    joining = is_rank()
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if joining else ranks or 1
    if device == "cuda" and torch.cuda.device_count() < local_ranks:
        raise ValueError(
            f"Each rank needs a GPU of its own: {local_ranks} needed, {torch.cuda.device_count()} found. "
            "Use fewer ranks, or the CPU."
        )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = threads or max(cores // local_ranks, 1)
    return (_join if joining else _start)(worker, args, ranks, device, threads)


def _join(worker: Callable[..., T], args: tuple, ranks: int | None, kind: str, threads: int) -> T | None:
    size = int(os.environ["WORLD_SIZE"])
    if ranks not in (None, size):
        raise ValueError(f"{ranks} ranks were asked for, but torchrun started {size}. Make the two agree.")
    device = _claim(kind, int(os.environ["LOCAL_RANK"]), threads)
    if not dist.is_initialized():
        # Later calls reuse the group: torchrun's store would still hold a destroyed one's addresses.
        _init_group(device)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    result = worker(device, *args)
    return result if dist.get_rank() == 0 else None


def _start(worker: Callable[..., T], args: tuple, ranks: int | None, kind: str, threads: int) -> T:
    size, job = ranks or 1, pickle.dumps((worker, args))
    script = sys.modules["__main__"].__file__ if getattr(worker, "__module__", "") == "__main__" else None
    env = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": _LOOPBACK,
        "NCCL_SOCKET_IFNAME": _LOOPBACK,
        "OMP_NUM_THREADS": str(threads),
    }
    processes: dict[Connection, subprocess.Popen] = {}
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="nemo-logprobs-"))
        for _ in range(size):
            ours, theirs = Pipe()
            stack.enter_context(ours)
            with theirs:
                # In a session of its own a rank is spared Ctrl-C, and can be ended along with its children.
                processes[ours] = subprocess.Popen(
                    [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), folder, *sys.path],
                    env=env,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            stack.callback(_end, processes[ours])
        for rank, pipe in enumerate(processes):
            with contextlib.suppress(ConnectionError):  # _collect reports a rank that has died
                pipe.send((rank, size, kind, threads, script, job))
        result = _collect(processes)
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in processes.values():
                process.wait(_EXIT_SECONDS)
        return result


def _collect(processes: dict[Connection, subprocess.Popen]) -> Any:
    """Wait for a reply from every rank, or for the first failure."""
    pipes = list(processes)
    results: dict[Connection, Any] = {}
    failure = None
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        # A rank that dies breaks the others' collectives. Look once more, to report the death and not that.
        ready = wait(waiting, timeout=0.2 if failure else None)
        if not ready:
            break
        for pipe in (pipe for pipe in waiting if pipe in ready):
            try:
                results[pipe], trace = pickle.loads(pipe.recv_bytes())
            except (EOFError, ConnectionError):
                code = processes[pipe].wait()
                how = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
                hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
                message = f"Rank {pipes.index(pipe)} {how} before it finished.{hint}"
                raise ChildProcessError(message) from None
            if trace and not failure:
                failure = results[pipe], RankTraceback(f"on rank {pipes.index(pipe)}\n{trace}")
    if failure:
        raise failure[0] from failure[1]
    return results[pipes[0]]


def _end(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # either means that it has ended already
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _serve() -> None:
    """The life of one rank: take a job from the parent, run it, and reply."""
    pipe, folder = Connection(int(sys.argv[1])), sys.argv[2]
    os.set_inheritable(pipe.fileno(), False)

    def end_with_parent() -> None:
        pipe.poll(None)  # the parent sends nothing after the job, so this returns when its end closes
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    try:
        rank, size, kind, threads, script, job = pipe.recv()
    except (EOFError, OSError):
        return end_with_parent()
    watcher = threading.Thread(target=end_with_parent, daemon=True)
    watcher.start()
    failed = False
    try:
        if script:
            multiprocessing.spawn.import_main_path(script)
        worker, args = pickle.loads(job)
        device = _claim(kind, rank, threads)
        store = dist.FileStore(os.path.join(folder, "store"), size)
        _init_group(device, store=store, rank=rank, world_size=size)
        result = worker(device, *args)
        reply = pickle.dumps((result if rank == 0 else None, None))
        dist.barrier()
        dist.destroy_process_group()
    except BaseException as error:
        failed, reply = True, pickle.dumps((_portable(error), traceback.format_exc()))
    sys.stdout.flush()
    with contextlib.suppress(ConnectionError):
        pipe.send_bytes(reply)
    if failed:
        watcher.join()  # leaving now would fail the other ranks' collectives, and bury this error


def _claim(kind: str, local_rank: int, threads: int) -> torch.device:
    torch.set_num_threads(threads)
    if kind == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _init_group(device: torch.device, **rendezvous: Any) -> None:
    if device.type == "cuda":
        dist.init_process_group("nccl", device_id=device, **rendezvous)
    else:
        dist.init_process_group("gloo", **rendezvous)


def _portable(error: BaseException) -> BaseException:
    """The error if it survives pickling, or else its message in the nearest built-in type that does."""
    with contextlib.suppress(Exception):
        if str(pickle.loads(pickle.dumps(error))) == str(error):
            return error
    kind = next((kind for kind in (ValueError, OSError) if isinstance(error, kind)), RuntimeError)
    return kind(f"{type(error).__name__}: {error}")
