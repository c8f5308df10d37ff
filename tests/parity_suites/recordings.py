"""Real recordings for the parity checker's fault suite, each with logits to compute faults from."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from nemo_logprobs.parity.scoring.model import load
from nemo_logprobs.rollouts import Rollout, read_rollouts

ROOT = Path(__file__).parents[2]
MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2": "distilbert/distilgpt2"}
TOKENS = {"float32": 200, "bfloat16": 2000}

VLLM = {
    "v0-float32": "nemo_logprobs/data/v0_float32.jsonl",
    "v1-float32": "tests/data/v1_float32_all.jsonl",
    "raw-float32": "tests/data/v1_raw_float32_all.jsonl.gz",
    "v0-bfloat16": "tests/data/v0_bfloat16_all.jsonl.gz",
    "v1-bfloat16": "tests/data/v1_bfloat16.jsonl.gz",
    "raw-bfloat16": "tests/data/v1_raw_bfloat16.jsonl.gz",
}
SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.0, "top_k": 50},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.05},
    {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.15},
]
PROMPTS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse.",
    "What is 17 times 23? Think step by step.",
    "Write a Python function that merges two sorted lists.",
    "Give me three tips for sleeping well.",
    "Who built the first railways, and why?",
    "Describe a market on a winter morning.",
    "How does a vaccine work?",
]


@dataclasses.dataclass
class Recording:
    name: str
    rollouts: list[Rollout]
    logits: list[Tensor]  # for each rollout, from another pass than the checker's, with rounding of their own


def load_model(name: str, dtype: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).eval()


@torch.no_grad()
def from_vllm(name: str, setting: str | None = None) -> Recording:
    """vLLM's, or one setting of it. Its logits are a trainer's: a pass over each rollout, with another
    attention kernel than the checker's."""
    rollouts = [one for one in read_rollouts(ROOT / VLLM[name]) if setting in (None, one.extra["setting"])]
    model = load(str(rollouts[0].model), getattr(torch, str(rollouts[0].dtype)), torch.device("cpu"))
    model.set_attn_implementation("eager")
    logits = []
    for one in rollouts:
        ids = torch.tensor([one.prompt_token_ids + one.token_ids[:-1]])
        logits.append(model(ids, logits_to_keep=len(one.token_ids)).logits[0])
    return Recording(name, rollouts, logits)


@torch.no_grad()
def from_transformers(key: str, dtype: str, setting: int, seed: int) -> Recording:
    """Sampled with transformers' own cache, filters and penalty. Its logits are those of each step."""
    model, params = load_model(MODELS[key], dtype), SETTINGS[setting]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[key])
    end = tokenizer.eos_token_id
    recording = Recording(f"{key}-{dtype}-{json.dumps(params)}", [], [])
    torch.manual_seed(seed * len(SETTINGS) + setting)
    while sum(map(len, recording.logits)) < TOKENS[dtype]:
        text = PROMPTS[int(torch.randint(len(PROMPTS), ()))]
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        prompt = tokenizer(text, return_tensors="pt")
        out = model.generate(
            **prompt,
            **{"top_k": 0, **params},
            do_sample=True,
            num_return_sequences=2 if dtype == "float32" else 8,
            max_new_tokens=64,
            pad_token_id=end,
            output_scores=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        start = prompt["input_ids"].shape[1]
        for row, ids in enumerate(out.sequences.tolist()):
            tokens = ids[start : ids.index(end, start) + 1] if end in ids[start:] else ids[start:]
            steps = range(len(tokens))
            rollout = Rollout(
                prompt_token_ids=ids[:start],
                token_ids=tokens,
                logprobs=[out.scores[i][row].log_softmax(0)[tokens[i]].item() for i in steps],
                sampling_params=params | {"min_p_last": True},
                model=MODELS[key],
                dtype=dtype,
                engine_kind="v1",  # with the flag above it samples alike, and it has every penalty
                logprobs_mode="processed_logprobs",
            )
            recording.rollouts.append(rollout)
            recording.logits.append(torch.stack([out.logits[i][row] for i in steps]).to(model.dtype))
    return recording
