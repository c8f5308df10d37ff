"""The mismatch metrics of a correct trainer on the vLLM recordings, beside one that ignores the filters.

Usage: python scripts/recorded_metrics.py [rollout files with processed logprobs]
"""

import functools
import sys
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from nemo_logprobs import TokenLogprobs
from nemo_logprobs.metrics import mismatch_metrics
from nemo_logprobs.policy import SamplingLogprobsMixin
from nemo_logprobs.rollouts import Rollout, read_rollouts

DATA = Path(__file__).parents[1] / "tests/data"
RECORDINGS = ["v1_float32_all.jsonl", "v0_bfloat16_all.jsonl.gz", "v1_bfloat16.jsonl.gz"]


@functools.cache
def load(name: str, dtype: str) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))


@torch.no_grad()
def score(rollout: Rollout) -> TokenLogprobs:
    worker = SamplingLogprobsMixin()
    worker.cfg = {"generation": {**rollout.sampling_params, "eos_token_id": rollout.eos_token_id}}
    engine = ("engine_kind", "engine_version", "logprobs_mode", "dtype")
    worker.sampling_overrides = {name: getattr(rollout, name) for name in engine}
    ids = torch.tensor([rollout.prompt_token_ids + rollout.token_ids])
    mask = torch.arange(ids.shape[1])[None] >= len(rollout.prompt_token_ids)
    logits = load(rollout.model, rollout.dtype)(ids, use_cache=False).logits
    return worker.compute_logprobs(logits, ids, token_mask=mask, unfiltered=True)


def report(path: Path) -> None:
    rollouts = list(read_rollouts(path))
    sampler = pad_sequence([torch.tensor(each.logprobs) for each in rollouts], batch_first=True)
    mask = torch.arange(sampler.shape[1]) < torch.tensor([[len(each.token_ids)] for each in rollouts])
    scores = [(score(each), len(each.prompt_token_ids)) for each in rollouts]
    columns = []
    for field in ("logprobs", "unfiltered_logprobs"):
        trainer = pad_sequence([getattr(out, field)[0, start:] for out, start in scores], batch_first=True)
        columns.append(mismatch_metrics(trainer, sampler, mask))
    print(f"\n{path.name:<34}{'correct':>14}{'unfiltered':>14}")
    for name in columns[0]:
        print(f"{name:<34}{columns[0][name]:>14.7g}{columns[1][name]:>14.7g}")


if __name__ == "__main__":
    for path in sys.argv[1:] or [DATA / name for name in RECORDINGS]:
        report(Path(path))
