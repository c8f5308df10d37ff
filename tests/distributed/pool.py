"""Runs a function on several ranks: in processes that outlive each test, or in torchrun's own.

`run(size, function, *args)` calls `function(group, *args)` on the first `size` ranks, and returns what
each returned. If any of them raises, so does `run`, with the tracebacks.
"""

import contextlib
import datetime
import multiprocessing
import multiprocessing.connection
import os
import pathlib
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from unittest import mock

import executor
import torch
import torch.distributed as dist

TIMEOUT = 600  # Seconds: enough for every rank to compile its kernels on a busy machine.
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
PRELOADED = ["torch._dynamo", "torch.distributed.tensor", "transformers.modeling_utils", "pytest"]
GRACE = 10  # How long the others may take once one rank has raised: they are probably waiting for it.


def join_world(backend, **options):
    """Joins the default group, and returns the groups of its first n ranks, by n."""
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group(backend, timeout=timeout, **options)
    sizes = range(1, dist.get_world_size() + 1)
    return {size: dist.new_group(list(range(size)), timeout=timeout) for size in sizes}


def attempt(function, group, args):
    try:
        return function(group, *args), None
    except Exception:
        return None, traceback.format_exc()


def unwrap(outcomes):
    ranks_by_error = {}
    for rank, (_, error) in enumerate(outcomes):
        if error:
            ranks_by_error.setdefault(error, []).append(rank)
    if ranks_by_error:
        raise AssertionError("\n".join(f"On ranks {r}: {error}" for error, r in ranks_by_error.items()))
    return [result for result, _ in outcomes]


def serve(rank, size, store, environment, pipe):
    os.environ.update(environment, GLOO_SOCKET_IFNAME=LOOPBACK)
    torch.set_num_threads(1)
    groups = join_world("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    # With more ranks than cores, gloo's polling threads preempt the very threads that they wait for.
    for name in pathlib.Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_text().startswith("gloo_tcp"):
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))
    with contextlib.suppress(EOFError):
        while True:
            size, function, args, settings = pickle.loads(pipe.recv_bytes())
            with mock.patch.dict(os.environ, settings):
                pipe.send_bytes(pickle.dumps(attempt(function, groups[size], args)))


def torchrun(*arguments, **variables):
    """Runs a program on two ranks over loopback, and returns torchrun's status and their output."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK} | variables
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            output, _ = process.communicate(timeout=TIMEOUT)
        finally:
            process.terminate()  # Unlike a kill, this lets torchrun end its ranks.
    return process.returncode, output


class Pool:
    """Processes joined over gloo. They start on first use, and are replaced if one hangs or dies."""

    def __init__(self, size, **environment):
        self.size, self.environment = size, environment
        self.processes, self.pipes = [], []

    def run(self, size, function, *args):
        job, outcomes = pickle.dumps((size, function, args, executor.current_settings())), {}
        if not self.processes:
            self._start()
        pipes, deadline = self.pipes[:size], time.monotonic() + TIMEOUT
        try:
            for pipe in pipes:
                pipe.send_bytes(job)
            while len(outcomes) < size and (left := deadline - time.monotonic()) > 0:
                for pipe in multiprocessing.connection.wait(set(pipes) - set(outcomes), left):
                    try:
                        outcomes[pipe] = pickle.loads(pipe.recv_bytes())
                    except (EOFError, ConnectionError):
                        outcomes[pipe] = None, "the process died"
                    if outcomes[pipe][1]:
                        deadline = min(deadline, time.monotonic() + GRACE)
        finally:
            if len(outcomes) < size or (None, "the process died") in outcomes.values():
                self.close()
        return unwrap([outcomes.get(pipe, (None, "no answer")) for pipe in pipes])

    def _start(self):
        # A fork server imports torch once for all ranks, but a GPU's driver does not survive a fork.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.directory = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            args = rank, self.size, f"{self.directory.name}/store", self.environment, theirs
            process = context.Process(target=serve, args=args, daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def close(self):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        if self.processes:
            self.directory.cleanup()
        self.processes, self.pipes = [], []


class Torchrun:
    """This process is one of the ranks. GPU tensors go over NCCL if each rank has a GPU to itself."""

    def __init__(self):
        nccl = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
        if nccl:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        self.groups = join_world("cpu:gloo,cuda:nccl" if nccl else "gloo")
        self.size = dist.get_world_size()

    def run(self, size, function, *args):
        job, outcomes = [args], [None] * self.size
        dist.broadcast_object_list(job, src=0)  # Hypothesis need not draw the same example on every rank.
        outcome = attempt(function, self.groups[size], job[0]) if dist.get_rank() < size else None
        dist.all_gather_object(outcomes, outcome)
        return unwrap(outcomes[:size])

    def close(self):
        dist.destroy_process_group()
