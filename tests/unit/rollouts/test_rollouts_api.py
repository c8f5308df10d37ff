"""Importing `nemo_logprobs.rollouts`, and the page about it."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import rollouts_checkpoint

from nemo_logprobs import cli


@pytest.mark.slow
def test_no_engine_is_imported_until_it_is_used():
    script = "import sys, nemo_logprobs.rollouts; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not {"vllm", "transformers", "urllib3", "tensordict"}.intersection(loaded.stdout.split())


def test_the_pages_snippets_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/rollouts.md").read_text()
    page = page.replace("HuggingFaceTB/SmolLM2-135M-Instruct", rollouts_checkpoint.save(tmp_path / "tiny"))
    monkeypatch.chdir(tmp_path)
    (command,) = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    assert cli.main(shlex.split(command.replace("\\\n", ""))[1:]) == 0
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(snippet, names)
    assert [len(names[name]) for name in ("rollouts", "scores")] == [4, 4]
