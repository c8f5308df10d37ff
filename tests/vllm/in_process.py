"""Runs in a vLLM environment: `in_process.py KIND MODEL FOLDER` records what the tests will judge."""

import dataclasses
import importlib
import json
import sys
from pathlib import Path

import hypothesis
import torch
from rollouts_strategies import SEEDED, samples

from nemo_logprobs import cli
from nemo_logprobs.rollouts import LogprobRequest, VLLMEngine, from_vllm, to_vllm, write_rollouts

PROMPTS = [[{"role": "user", "content": "Name a river."}], "The lighthouse keeper", [504, 3163, 31936]]
SETTINGS = [
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"temperature": 1.3, "top_k": 50, "top_p": 0.8, "min_p": 0.05},
    {
        "top_k": 40,
        "repetition_penalty": 1.2,
        "presence_penalty": 0.4,
        "frequency_penalty": 0.3,
        "min_tokens": 8,
    },
]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


def exercise(engine, folder):
    """What every engine is put through. Each refusal is saved as text."""
    calls = {
        "sampled": lambda: [
            rollout
            for seed, setting in enumerate(SETTINGS)
            for rollout in engine.generate(PROMPTS, n=[1, 2, 1], max_new_tokens=16, seed=seed, **setting)
        ],
        "listed": lambda: sample(logprobs=LogprobRequest(top=5, prompt=True), top_k=3),
        "chosen": lambda: sample(logprobs=LogprobRequest(token_ids=[28, 30])),
        "stopped": lambda: sample(stop="e", max_tokens=30),
        "constrained": lambda: sample(json_schema=SCHEMA, max_tokens=30),
        "scored": lambda: engine.score(PROMPTS),
        "greedy": lambda: sample(do_sample=False),
        "too_many": lambda: sample(logprobs=LogprobRequest(top=21)),
        "bad_schema": lambda: sample(json_schema={"type": "nonsense"}),
        "too_long": lambda: sample(max_tokens=254),
    }

    def sample(**arguments):
        return engine.generate(PROMPTS[1:2], **{"top_k": 20, "max_tokens": 6, "seed": 0} | arguments)

    for name, call in calls.items():
        try:
            write_rollouts(folder / f"{name}.jsonl", call())
        except ValueError as error:
            (folder / f"{name}.txt").write_text(str(error))


@SEEDED
@hypothesis.given(samples())
def round_trip(has_kept_sets, rollouts):
    if not has_kept_sets:
        rollouts = [dataclasses.replace(rollout, sampling_mask=None) for rollout in rollouts]
    assert from_vllm(to_vllm(rollouts)) == rollouts


def main(kind, model, folder):
    importlib.import_module(f"cpu_{kind}")
    options = {"enforce_eager": True, "max_model_len": 256, "block_size": 16 if kind == "v0" else 32}
    flags = [f"--engine-arg={key}={json.dumps(value)}" for key, value in options.items()]
    flags += ["--model", model, "--dtype=float32", "--temperature=0.8", "--top-p=0.9", "--max-tokens=12"]
    assert cli.main(["record", *flags, f"--output={folder}/command.jsonl"]) == 0

    with VLLMEngine(model, dtype="float32", **options) as engine:
        exercise(engine, folder)
        with VLLMEngine(engine._llm) as borrower:
            request = LogprobRequest(top=2, prompt=True)
            borrowed = borrower.generate(PROMPTS[1:2], n=2, top_k=5, max_tokens=4, seed=0, logprobs=request)
        write_rollouts(folder / "borrowed.jsonl", borrowed)
        write_rollouts(
            folder / "afterwards.jsonl", engine.generate(PROMPTS[1:2], top_k=5, max_tokens=4, seed=0)
        )
    assert not torch.distributed.is_initialized(), "closing leaves no process group behind"
    round_trip(kind == "v1")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
