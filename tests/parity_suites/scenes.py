"""Models of several architectures, with rollouts drawn from them, for the checker's suites and tests."""

from __future__ import annotations

import copy
import dataclasses
import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from nemo_logprobs import Sampling, token_logprobs
from nemo_logprobs.parity.scoring.model import load

from .recordings import MODELS, PROMPTS

TINY: dict[str, dict[str, Any]] = {
    "llama": {},
    "gpt2": {},
    "granite": {"logits_scaling": 6.0, "attention_multiplier": 0.25},
    "cohere": {"logit_scale": 0.25},
    "gemma2": {"final_logit_softcapping": 20.0, "query_pre_attn_scalar": 16},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 32},
}
REAL = {"smollm2": MODELS["smollm2"]}

_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 512}
_SIZES |= {"intermediate_size": 64, "num_key_value_heads": 4, "head_dim": 16, "max_position_embeddings": 2100}

Row = dict[str, Any]  # a rollout, as a file has it


def tiny(kind: str, dtype: str, seed: int) -> Any:
    """Random weights, scaled so that the next token's distribution is peaked and depends on the context."""
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(kind, **_SIZES, **ids, **TINY[kind])
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        gains = {"embed": 1 if kind == "gemma2" else 8, "wte": 8, "wpe": 2, "q_proj": 1.5, "o_proj": 0.6}
        gains["lm_head"] = 6 * TINY[kind].get("logits_scaling", 1) / TINY[kind].get("logit_scale", 1)
        if weight.dim() > 1:
            weight.normal_(std=next((x for part, x in gains.items() if part in name), 1) / 8)
    return _as_loaded(model, dtype)


def _as_loaded(model: Any, dtype: str) -> Any:
    """As `from_pretrained` gives it, with RoPE's frequencies still in float32."""
    for weight in model.parameters():
        weight.data = weight.data.to(getattr(torch, dtype))
    return model


@dataclasses.dataclass
class Scene:
    """`model` is the checker's. `engine` has the same weights and another attention kernel, so that in 16
    bits its rounding is its own."""

    name: str
    dtype: str
    model: Any
    engine: Any
    prompt: Callable[[random.Random], list[int]]

    def draw(
        self,
        rng: random.Random,
        params: dict[str, Any],
        lengths: Sequence[int],
        group: int = 1,
        turn: int = 0,
        one_seed: bool = False,
    ) -> list[Row]:
        """A padded batch, a token at a time with a cache. Each `group` of rollouts shares a prompt, three
        tokens of a tool follow every `turn` that are sampled, and `one_seed` gives all the same noise."""
        prompts = [self.prompt(rng) for _ in range(-(-len(lengths) // group))]
        prompts = [prompts[number // group] for number in range(len(lengths))]
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(one)) + one for one in prompts])
        mask = torch.tensor([[0] * (width - len(one)) + [1] * len(one) for one in prompts])
        sampled = [not turn or step % (turn + 3) < turn for step in range(max(lengths))]
        noise = torch.Generator().manual_seed(rng.getrandbits(32))
        cache, tokens, logprobs = None, [], []
        for is_sampled in sampled:
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            inputs = {"attention_mask": mask, "position_ids": positions, "cache": cache}
            out = self.engine(ids, **inputs, use_cache=True, logits_to_keep=1)
            rows = _distribution(out.logits[:, -1], params)
            race = torch.empty_like(rows[: 1 if one_seed else None]).exponential_(generator=noise)
            ids = (rows - race.log()).argmax(1, keepdim=True)
            ids = ids if is_sampled else torch.randint(3, 500, ids.shape, generator=noise)
            tokens.append(ids)
            logprobs.append(rows.gather(1, ids) if is_sampled else torch.zeros(ids.shape))
            cache, mask = out.cache, torch.cat([mask, torch.ones_like(ids)], 1)
        origin = {"dtype": self.dtype, "engine_kind": "v1", "logprobs_mode": "processed_logprobs"}
        origin |= {"sampling_params": params}
        each = zip(
            prompts, torch.cat(tokens, 1).tolist(), torch.cat(logprobs, 1).tolist(), lengths, strict=True
        )
        return [
            origin
            | {"prompt_token_ids": prompt, "token_ids": x[:n], "logprobs": y[:n], "loss_mask": sampled[:n]}
            for prompt, x, y, n in each
        ]


def _distribution(logits: Tensor, params: dict[str, Any]) -> Tensor:
    """By transformers' own filters, in vLLM V1's order."""
    steps = [transformers.TemperatureLogitsWarper(float(params["temperature"]))]
    filters = {"min_p": "MinPLogitsWarper", "top_k": "TopKLogitsWarper", "top_p": "TopPLogitsWarper"}
    steps += [getattr(transformers, kind)(params[name]) for name, kind in filters.items() if name in params]
    return functools.reduce(lambda scores, step: step(None, scores), steps, logits.float()).log_softmax(1)


def scene(name: str, dtype: str, seed: int) -> Scene:
    if name in TINY:
        model = tiny(name, dtype, seed)

        def prompt(rng: random.Random) -> list[int]:
            return [1, *(rng.randrange(3, 512) for _ in range(rng.randint(4, 14)))]
    else:
        model = load(REAL[name], getattr(torch, dtype), torch.device("cpu"))
        tokenizer = transformers.AutoTokenizer.from_pretrained(REAL[name])

        def prompt(rng: random.Random) -> list[int]:
            chat = [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": rng.choice(PROMPTS)},
            ]
            return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    engine = copy.deepcopy(model)
    engine.set_attn_implementation("eager")
    return Scene(name, dtype, model, engine, prompt)


def score(model: Any, row: Row, before: Sequence[int] = (), **inputs: Any) -> list[float]:
    """The completion's logprobs from one plain pass, after the ids `before` the prompt."""
    ids = torch.tensor([[*before, *row["prompt_token_ids"], *row["token_ids"][:-1]]])
    inputs = {"attention_mask": torch.ones_like(ids), "logits_to_keep": len(row["token_ids"])} | inputs
    logits = model(input_ids=ids, use_cache=False, **inputs).logits[0]
    out = token_logprobs(logits, torch.tensor(row["token_ids"]), Sampling(**row["sampling_params"]))
    return out.logprobs.tolist()


def across(first: Any, second: Any, row: Row, at: int) -> list[float]:
    """The completion's logprobs if `first` reads `at` ids, and `second` goes on from its KV cache."""
    ids = torch.tensor([row["prompt_token_ids"] + row["token_ids"][:-1]])
    before = first(input_ids=ids[:, :at], use_cache=True)
    after = second(input_ids=ids[:, at:], cache=before.cache, use_cache=True)
    logits = torch.cat([before.logits, after.logits], 1)[0, -len(row["token_ids"]) :]
    out = token_logprobs(logits, torch.tensor(row["token_ids"]), Sampling(**row["sampling_params"]))
    return out.logprobs.tolist()


def written(rows: Sequence[Row], side: str, values: Sequence[list[float]]) -> list[Row]:
    key = "logprobs" if side == "sampler" else "trainer_logprobs"
    return [row | {key: x} for row, x in zip(rows, values, strict=True)]
