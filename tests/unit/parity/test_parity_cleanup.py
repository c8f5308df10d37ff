"""A run that fails or is stopped leaves no report and no temporary file."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time

import pytest
from records import RECORD
from tiny_models import write

from nemo_logprobs.cli import main

ONE = RECORD | {"trainer_logprobs": RECORD["logprobs"]}


@contextlib.contextmanager
def room_for(size):
    """A write past this size fails part of the way through, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def command(tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "out"))
    reports = f"--json {tmp_path}/out/report.json --html {tmp_path}/out/report.html"
    return ["parity", write(tmp_path / "rollouts.jsonl", [ONE]), "--no-model", *reports.split()]


@pytest.mark.parametrize(("size", "named"), [(6000, "out/report.html"), (100, "the temporary file")])
def test_a_full_disk_leaves_nothing_and_the_error_names_the_file(command, tmp_path, capsys, size, named):
    assert main(command) == 0 and len(os.listdir(tmp_path / "out")) == 2
    with room_for(size):
        status = main(command)
    assert status == 2 and named in capsys.readouterr().err
    assert os.listdir(tmp_path / "out") == [] and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_disk_that_fills_with_the_scores(command, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "w+b"))  # noqa: SIM115
    assert main(command) == 2 and f"a temporary file in {tmp_path}/out" in capsys.readouterr().err
    assert os.listdir(tmp_path / "out") == []


def test_a_page_is_taken_back_if_the_json_cannot_be_written(command, tmp_path, capsys):
    (tmp_path / "out/report.json").symlink_to("/dev/full")
    (tmp_path / "out/report.html").symlink_to(tmp_path / "out/page.html")
    assert main(command) == 2 and "report.json: No space left" in capsys.readouterr().err
    assert all(path.is_symlink() for path in (tmp_path / "out").iterdir())


def test_a_report_may_not_replace_a_folders_rollouts(command, tmp_path, capsys):
    assert main(["parity", str(tmp_path), "--no-model", "--json", command[1]]) == 2
    assert "would overwrite the rollouts" in capsys.readouterr().err and os.path.getsize(command[1])


@pytest.mark.parametrize("stage", ["reading", pytest.param("writing", marks=pytest.mark.slow)])
def test_sigterm_leaves_nothing(command, tmp_path, stage):
    """The command waits at a pipe that nobody opens: its input, or its second report."""
    os.mkfifo(pipe := tmp_path / "pipe")
    command[1 if stage == "reading" else 4] = str(pipe)
    awaited, env = (
        "*/plan" if stage == "reading" else "*.html",
        os.environ | {"TMPDIR": str(tmp_path / "out")},
    )
    process = subprocess.Popen([sys.executable, "-m", "nemo_logprobs", *command], env=env)
    try:
        while not any((tmp_path / "out").glob(awaited)):
            assert process.poll() is None
            time.sleep(0.02)
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
    finally:
        process.kill()
    assert os.listdir(tmp_path / "out") == []
