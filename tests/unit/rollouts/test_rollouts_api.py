"""The public names of `nemo_logprobs.rollouts`, which are promised for good, and the page about them."""

import dataclasses
import inspect
import operator
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import rollouts_checkpoint

from nemo_logprobs import cli, rollouts

CALL = "*, logprobs=LogprobRequest(top=0, prompt=False, token_ids=()), batch_size=None, progress=None"
SIGNATURES = {
    "Logprob": "(token_id, logprob, rank=None, decoded_token=None)",
    "LogprobRequest": "(*, top=0, prompt=False, token_ids=())",
    "Engine.generate": f"(self, prompts, {CALL}, **sampling)",
    "Engine.score": f"(self, sequences, {CALL})",
    "CollectiveEngine.generate": "(self, prompts, **arguments)",
    "CollectiveEngine.score": "(self, sequences, **arguments)",
    "CollectiveEngine": "(load, *, group=None, src=0)",
    "ServerEngine": "(url, *, model=None, tokenizer=None, api_key_env=None, timeout=300.0, retries=2, "
    "concurrency=16, logprobs_mode=None)",
    "TransformersEngine": "(model, *, tokenizer=None, dtype=None, device=None, "
    "logprobs_mode='processed_logprobs', trust_remote_code=False)",
    "VLLMEngine": "(model, *, fallback=False, **options)",
    "dump_batch": "(path, input_ids, mask, logprobs, trainer_logprobs=None, *, kept=None, "
    "attention_mask=None, sampling=None, token_versions=None, trainer_version=None, **origin)",
    "read_rollouts": "(path)",
    "write_rollouts": "(path, rollouts, *, mode='x')",
    "from_vllm": "(output)",
    "to_vllm": "(rollouts)",
    "from_openai": "(reply, *, prompt_token_ids=None)",
    "from_sglang": "(reply, *, prompt_token_ids=None, request=None)",
    "to_openai": "(rollouts, *, chat=False)",
    "to_sglang": "(rollout)",
    **dict.fromkeys(["to_tensors", "to_tensordict"], "(rollouts, *, pad_token_id=0, ragged=False)"),
    "join_turns": "(turns)",
}
FIELDS = (
    "prompt_token_ids token_ids logprobs trainer_logprobs loss_mask sampling_mask sampling_mask_logprobs "
    "token_versions "
    "ranks decoded_tokens "
    "top_logprobs prompt_logprobs prompt_ranks prompt_decoded_tokens prompt_top_logprobs text finish_reason "
    "sampling_params model dtype engine_kind engine_version logprobs_mode eos_token_id trainer_version extra"
)


def test_public_names():
    assert set(rollouts.__all__) == {"Rollout", *(name.partition(".")[0] for name in SIGNATURES)}
    assert " ".join(field.name for field in dataclasses.fields(rollouts.Rollout)) == FIELDS


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(operator.attrgetter(name)(rollouts)).parameters.values()
    assert str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters])) == SIGNATURES[name]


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
