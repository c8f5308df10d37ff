"""Faults in how a side runs the model, staged with none of the checker's own code."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_logprobs.parity import check_parity

from .scenes import Row, Scene, across, score, written

SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.0, "top_p": 0.95},
    {"temperature": 0.8, "top_k": 40},
]
Values = list[list[float]]


@dataclasses.dataclass
class Staged:
    """A side's faulty logprobs, and what the checker is given to find the cause."""

    cause: str
    values: Values
    model: Any = None  # if it is not the scene's
    rows: list[Row] | None = None  # then the sampler is at fault, and drew its tokens under the fault
    also_model: tuple[Path, ...] = ()
    side: str | None = None  # "sampler", "trainer" or "both", if it cannot be either
    with_versions: list[Row] | None = None  # the sound rows, with the sampler's token_versions


class Stage:
    """One sound file, with both sides' logprobs. Each fault's method returns None where it does not apply."""

    def __init__(self, scene: Scene, rng: random.Random, folder: Path, **layout: Any) -> None:
        self.scene, self.rng, self.folder, self.exact = scene, rng, folder, scene.dtype == "float32"
        self.config = scene.model.config
        count, longest = (
            (rng.randint(6, 12), rng.randint(30, 60))
            if self.exact
            else (rng.randint(12, 24), rng.randint(50, 90))
        )
        lengths = [rng.randint(longest * 2 // 3, longest) for _ in range(count)]
        layout = {"params": rng.choice(SETTINGS), "lengths": lengths, "turn": rng.choice([0, 0, 17])} | layout
        rows = scene.draw(rng, **layout)
        self.rows = written(rows, "trainer", [score(scene.engine, row) for row in rows])

    def size(self, exact: tuple[float, float], coarse: tuple[float, float]) -> float:
        """Log-uniform in the dtype's range."""
        return math.exp(self.rng.uniform(*map(math.log, exact if self.exact else coarse)))

    def each(self, model: Any) -> Values:
        return [score(model, row) for row in self.rows]

    def updated(self, model: Any, size: float) -> Any:
        model, noise = copy.deepcopy(model), torch.Generator().manual_seed(self.rng.getrandbits(32))
        for name, weight in model.named_parameters():
            if weight.dim() > 1 and "embed" not in name:
                weight += (size * weight.float().std() * torch.randn(weight.shape, generator=noise)).to(
                    weight.dtype
                )
        return model

    def _as_drawn(self, cause: str, model: Any, rows: list[Row]) -> Staged:
        """The file's draws become the faulty ones, since the trainer and the checker have something else."""
        rows = written(rows, "trainer", [score(model, row) for row in rows])
        return Staged(cause, [row["logprobs"] for row in rows], model, rows)

    def other_weights(self) -> Staged:
        size = self.size((5e-4, 0.1), (0.008, 0.1))
        if self.rng.random() < 0.5:
            return self._as_drawn("weights", self.updated(self.scene.model, size), self.rows)
        return Staged("weights", self.each(self.updated(self.scene.engine, size)))

    def another_checkpoint(self, size: float | None = None) -> Staged:
        size = size or self.size((5e-4, 0.1), (0.008, 0.1))
        paths = self.folder / "decoy", self.folder / "true"
        for path in paths:
            (other := self.updated(self.scene.engine, size)).save_pretrained(path)
        return Staged("weights", self.each(other), also_model=paths)

    def adapter_not_loaded(self) -> Staged:
        import peft

        names = ["c_attn"] if self.scene.name == "gpt2" else ["q_proj", "v_proj"]
        options = peft.LoraConfig(r=4, target_modules=names, fan_in_fan_out=self.scene.name == "gpt2")
        torch.manual_seed(self.rng.getrandbits(32))
        model = peft.get_peft_model(copy.deepcopy(self.scene.model), options).eval().requires_grad_(False)
        size = self.size((1e-3, 0.1), (0.01, 0.1))
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_(std=size)
        return self._as_drawn("weights", model, self.rows)

    def bos_added(self) -> Staged:
        if self.rng.random() < 0.5:
            rows = [row | {"prompt_token_ids": row["prompt_token_ids"][1:]} for row in self.rows]
            return self._as_drawn("prompt", self.scene.model, rows)
        return Staged(
            "prompt", [score(self.scene.engine, row, [self.config.bos_token_id]) for row in self.rows]
        )

    def bos_dropped(self) -> Staged:
        rows = (row | {"prompt_token_ids": row["prompt_token_ids"][1:]} for row in self.rows)
        return Staged("prompt", [score(self.scene.engine, row) for row in rows])

    def left_padding_attended_to(self) -> Staged:
        width = max(len(row["prompt_token_ids"]) for row in self.rows) + self.rng.choice([0, 0, 5, 20])
        pads = ([self.config.pad_token_id] * (width - len(row["prompt_token_ids"])) for row in self.rows)
        return Staged(
            "prompt", [score(self.scene.engine, *pair) for pair in zip(self.rows, pads, strict=True)]
        )

    def packed(self, restart: bool, attend: bool, size: int | None = None) -> Staged:
        size, values, before, positions = size or self.rng.randint(2, 5), [], [], []
        for number, row in enumerate(self.rows):
            before, positions = ([], []) if number % size == 0 else (before, positions)
            ids = row["prompt_token_ids"] + row["token_ids"]
            own = [position + len(before) * (not restart) for position in range(len(ids))]
            given = torch.tensor([positions * attend + own[:-1]])
            values.append(score(self.scene.engine, row, before * attend, position_ids=given))
            before, positions = before + ids, positions + own
        return Staged("context", values)

    def attention_across_a_pack(self) -> Staged:
        return self.packed(restart=self.rng.random() < 0.5, attend=True)

    def positions_not_restarted(self) -> Staged | None:
        """RoPE depends only on distances, so this is a fault only with learned positions."""
        return self.packed(restart=False, attend=False) if self.scene.name == "gpt2" else None

    def _onset(self) -> int:
        prompt = max(len(row["prompt_token_ids"]) for row in self.rows)
        return prompt + self.rng.randint(6, min(len(row["token_ids"]) for row in self.rows) * 2 // 3)

    def fp8_cache_from_a_position(self, start: int | None = None) -> Staged:
        dtype = torch.float8_e4m3fn if start or self.rng.random() < 0.5 else torch.float8_e5m2
        start = start or self._onset()

        def quantised(_: Any, __: Any, out: Tensor) -> Tensor:
            return torch.cat([out[:, :start], out[:, start:].to(dtype).to(out.dtype)], 1)

        with self._hooked(("k_proj", "v_proj", "c_attn"), quantised):
            return Staged("position", self.each(self.scene.engine))

    def a_sliding_window(self) -> Staged:
        window, values = self._onset(), []
        for row in self.rows:
            at = torch.arange(len(row["prompt_token_ids"]) + len(row["token_ids"]) - 1)
            seen = (at[:, None] >= at) & (at[:, None] - at < window)
            mask = torch.zeros(seen.shape, dtype=self.scene.engine.dtype).masked_fill(~seen, -1e4)
            values.append(score(self.scene.engine, row, attention_mask=mask[None, None]))
        return Staged("position", values)

    def encoded_again(self, count: int | None = None) -> Staged:
        """In some rollouts two tokens become one, or one two, and the values are stored as they come."""
        values = [row["trainer_logprobs"] for row in self.rows]
        for number in self.rng.sample(range(len(values)), count or self.rng.randint(1, len(values) // 2)):
            ids = self.rows[number]["token_ids"]
            at, new = self.rng.randint(3, len(ids) * 2 // 3), self.rng.randrange(3, 500)
            changed = (
                [*ids[:at], new, *ids[at + 2 :]]
                if count or self.rng.random() < 0.5
                else [*ids[:at], new, *ids[at:]]
            )
            values[number] = [*score(self.scene.engine, self.rows[number] | {"token_ids": changed}), 0.0][
                : len(ids)
            ]
        return Staged("retokenized", values)

    def other_experts(self, jitter: float | None = None) -> Staged | None:
        """The router chooses by slightly different scores, and weights its choice by the right ones."""
        if not hasattr(self.config, "num_experts_per_tok"):
            return None
        jitter = jitter or self.size((0.003, 0.05), (0.03, 0.1))
        noise = torch.Generator().manual_seed(self.rng.getrandbits(32))

        def chosen(router: Any, _: Any, out: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            logits = out[0].float()
            experts = (
                (logits + jitter * torch.randn(logits.shape, generator=noise)).topk(router.top_k).indices
            )
            weights = logits.softmax(1).gather(1, experts)
            weights /= weights.sum(1, keepdim=True) if getattr(router, "norm_topk_prob", True) else 1
            return out[0], weights.to(out[1].dtype), experts

        with self._hooked(("mlp.gate",), chosen):
            return Staged("routing", self.each(self.scene.engine))

    def scale_or_soft_cap_dropped(self) -> Staged | None:
        engine = (
            copy.deepcopy(self.scene.engine) if self.scene.name in ("granite", "cohere", "gemma2") else None
        )
        if engine is None:
            return None
        engine.logit_scale = engine.config.logits_scaling = 1.0
        engine.config.final_logit_softcapping = None
        return Staged("logit_scale", self.each(engine))

    def zeros_at_the_ends(self, last: bool | None = None) -> Staged:
        last, values = self.rng.random() < 0.5 if last is None else last, []
        for row in self.rows:
            on = [index for index, sampled in enumerate(row["loss_mask"]) if sampled]
            ends = on[-1:] if last else [index for index in on if index - 1 not in on]
            values.append([0.0 if index in ends else x for index, x in enumerate(row["trainer_logprobs"])])
        return Staged("zeroed", values)

    def filter_missing_in_some_rollouts(self) -> Staged | None:
        params = self.rows[0]["sampling_params"]
        if "top_p" not in params:
            return None
        values, bare = [row["trainer_logprobs"] for row in self.rows], {"temperature": params["temperature"]}
        for number in self.rng.sample(range(len(values)), 2):
            values[number] = score(self.scene.engine, self.rows[number] | {"sampling_params": bare})
        return Staged("raw_logprobs" if params["temperature"] == 1 else "unfiltered", values)

    def _old_weights(self, size: float | None, given: bool) -> tuple[Any, tuple[Path, ...]]:
        old = self.updated(self.scene.engine, size or self.size((2e-3, 0.05), (0.02, 0.08)))
        if given:
            old.save_pretrained(self.folder / "old")
        return old, (self.folder / "old",) * given

    def updated_in_flight(
        self, given: bool = False, keeps_cache: bool | None = None, size: float | None = None
    ) -> Staged:
        """The old weights draw each rollout up to a token of its own, and the checker's model the rest."""
        old, paths = self._old_weights(size, given)
        keeps_cache = self.rng.random() < 0.5 if keeps_cache is None else keeps_cache
        values, rows = [], []
        for row in self.rows:
            count = self.rng.randint(3, len(row["token_ids"]) - 3)  # of the tokens that the old weights draw
            if keeps_cache:
                values.append(across(old, self.scene.engine, row, len(row["prompt_token_ids"]) + count - 1))
            else:
                values.append(score(old, row)[:count] + row["trainer_logprobs"][count:])
            rows.append(row | {"token_versions": [0] * count + [1] * (len(row["token_ids"]) - count)})
        return Staged("weights", values, also_model=paths, side="sampler", with_versions=rows)

    def stale_prefix_cache(self, given: bool = False, size: float | None = None) -> Staged:
        """The old weights made the keys and values of each prompt's first ids."""
        old, paths = self._old_weights(size, given)
        cached = min(len(row["prompt_token_ids"]) for row in self.rows) - 1
        values = [across(old, self.scene.engine, row, cached) for row in self.rows]
        return Staged("weights", values, also_model=paths, side="sampler")

    def padding_in_the_file(self) -> Staged:
        width = max(len(row["prompt_token_ids"]) for row in self.rows) + self.rng.choice([0, 0, 5])
        prompts = (
            ([self.config.pad_token_id] * width + row["prompt_token_ids"])[-width:] for row in self.rows
        )
        rows = [row | {"prompt_token_ids": ids} for row, ids in zip(self.rows, prompts, strict=True)]
        return Staged("padding", [row["logprobs"] for row in rows], rows=rows, side="both")

    def dropout_left_on(self) -> Staged | None:
        if self.scene.name != "gpt2":  # the others have no dropout
            return None
        torch.manual_seed(self.rng.getrandbits(32))
        return Staged("dropout", self.each(copy.deepcopy(self.scene.engine).train()), side="trainer")

    @contextlib.contextmanager
    def _hooked(self, endings: tuple[str, ...], hook: Callable[..., Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, module in self.scene.engine.named_modules():
                if name.endswith(endings):
                    stack.enter_context(module.register_forward_hook(hook))
            yield

    def check(self, staged: Staged, side: str, **options: Any) -> dict[str, Any]:
        rows = staged.rows or written(self.rows, side, staged.values)
        given = {"model": staged.model or self.scene.model, "also_model": staged.also_model}
        return check_parity(rows, **(options or given)).to_dict()

    def counts(self, staged: Staged, plain: Values) -> bool:
        """Whether the fault moves a token by 0.01 in float32, or in 16 bits doubles the error where it
        strikes. `plain` is what the checker's model gives for the sound file."""
        if staged.side == "both":
            return True
        on = torch.tensor([x for row in self.rows for x in row["loss_mask"]])
        sound, stated = (
            [row["trainer_logprobs"] for row in rows] for rows in (self.rows, staged.rows or self.rows)
        )
        faulty, ours, sound, stated = (
            torch.tensor([x for row in rows for x in row])[on]
            for rows in (staged.values, plain, sound, stated)
        )
        struck = (faulty - stated).abs() > (0.01 if self.exact else 1e-4)
        error = faulty - (stated if staged.rows else ours)
        return bool(struck.any() and error[struck].abs().mean() >= 2 * (sound - ours)[struck].abs().mean())


FAULTS: dict[str, Callable[[Stage], Staged | None]] = {
    "other weights": Stage.other_weights,
    "another checkpoint, with --also-model": Stage.another_checkpoint,
    "an adapter not loaded": Stage.adapter_not_loaded,
    "BOS added": Stage.bos_added,
    "BOS dropped": Stage.bos_dropped,
    "left padding attended to": Stage.left_padding_attended_to,
    "attention across a pack": Stage.attention_across_a_pack,
    "positions not restarted": Stage.positions_not_restarted,
    "an FP8 cache from a position": Stage.fp8_cache_from_a_position,
    "a sliding window": Stage.a_sliding_window,
    "encoded again": Stage.encoded_again,
    "other experts": Stage.other_experts,
    "scale or soft cap dropped": Stage.scale_or_soft_cap_dropped,
    "zeros at the ends": Stage.zeros_at_the_ends,
    "filter missing in two rollouts": Stage.filter_missing_in_some_rollouts,
    "an update in flight": Stage.updated_in_flight,
    "an update in flight, with --also-model": lambda stage: stage.updated_in_flight(given=True),
    "a stale prefix cache": Stage.stale_prefix_cache,
    "a stale prefix cache, with --also-model": lambda stage: stage.stale_prefix_cache(given=True),
    "padding in the file": Stage.padding_in_the_file,
    "dropout left on": Stage.dropout_left_on,
}
