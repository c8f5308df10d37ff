"""Lays a padded or packed batch out so that the model sees each sample as if it were alone.

Every causal model is right on rows that are padded on the right, whatever its positions, convolutions or
recurrent state. So samples are moved there for the model, and its hidden states are moved back. Packed
samples stay packed for a model that is seen to keep them apart.
"""

from __future__ import annotations

import dataclasses
import inspect
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ...distributed.dtensor import is_dtensor
from ...sampling import is_integer
from .check import without_dropout
from .head import find_head
from .notices import warn_once

_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "cache_position")
"""The model's keywords that describe one layout, and are wrong for another."""

_TEXT_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", *_BOUNDS)
_PER_TOKEN_SUFFIXES = ("_ids", "_embeds", "_mask", "_inputs")

_KEEPS_APART: weakref.WeakKeyDictionary[nn.Module, dict[Any, bool]] = weakref.WeakKeyDictionary()
"""For each model and attention implementation, whether `position_ids` alone keep packed samples apart."""


@dataclasses.dataclass
class Batch:
    """The model's inputs, and how they relate to the caller's [B, S] tokens."""

    inputs: dict[str, Any]
    shape: tuple[int, ...]  # of the ids that the model gets
    real: Tensor | None = None  # bool [B, S]: not padding
    has_context: Tensor | None = None  # bool [B, S]: a real token of the same sample comes before it
    bounds: Tensor | None = None  # of packed samples, among the B x S tokens in row-major order
    sources: Tensor | None = None  # [B, S]: each token's place in the model's flattened batch, if it moved

    def restore(self, values: Any) -> Tensor:
        """From [*shape, width] hidden states or logits to [B, S, width].

        Padding takes the row of the last real token, so that a token after a gap is predicted rightly.
        """
        if self.sources is None:
            return values
        if not is_dtensor(values):
            return values.flatten(0, 1)[self.sources.to(values.device)]

        from torch.distributed.tensor import Replicate, Shard

        mesh, width = values.device_mesh, values.shape[2]
        placements = [Shard(2) if p.is_shard(2) or p.is_shard(-1) else Replicate() for p in values.placements]
        local = self.restore(values.redistribute(placements=placements).to_local())
        shape, stride = (*self.sources.shape, width), (self.sources.shape[1] * width, width, 1)
        return type(values).from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


@torch._disable_dynamo
def lay_out(model: nn.Module, input_ids: Tensor, inputs: dict[str, Any], cu_seqlens: Any) -> Batch:
    """Waits for the device, unless there is no attention mask and nothing that could describe packing."""
    as_given = Batch(inputs, tuple(input_ids.shape))
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if cu_seqlens is None and inputs.get("cu_seq_lens_q") is not None:
        cu_seqlens = torch.as_tensor(inputs["cu_seq_lens_q"]).flatten()
    may_be_packed = cu_seqlens is not None or positions is not None or inputs.get("seq_idx") is not None
    if (mask is None and not may_be_packed) or is_dtensor(input_ids):
        return as_given
    if mask is not None and getattr(mask, "shape", None) != input_ids.shape:
        return as_given  # A 4D mask, or one that covers a cache too, is the caller's own layout.
    # By the keywords and not by their values, so that all ranks of a sharded model run the trial together.
    can_stay_packed = may_be_packed and _keeps_packed_samples_apart(model, input_ids.device)
    if input_ids.numel() == 0:
        return as_given

    real = torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask.to(input_ids.device).bool()
    starts = _sample_starts(real, inputs, cu_seqlens)
    sample = starts.flatten().cumsum(0) - 1  # of each token
    bounds = nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=real.numel())
    reals_before = nn.functional.pad(real.flatten().cumsum(0), (1, 0))  # [B x S + 1]
    offsets = reals_before[:-1] - reals_before[bounds[sample]]  # real tokens before it in its sample
    lengths = reals_before[bounds].diff()
    known = dataclasses.replace(as_given, real=real, has_context=(offsets > 0).view_as(real))

    if len(lengths) == len(real):  # one sample a row
        if not (real[:, 1:] & ~real[:, :-1]).any():
            return known
        width = real.shape[1]
        return _moved(known, real, sample * width + offsets, (len(real), width), padded=True)

    known.bounds = bounds
    known.inputs = inputs = inputs | {"use_cache": False}  # With a cache, transformers ignores packing.
    has_text_positions = positions is None or positions.dim() <= 2
    if has_text_positions:
        inputs.pop("position_ids", None)
    only_text = all(name in _TEXT_INPUTS for name, value in inputs.items() if isinstance(value, Tensor))
    if can_stay_packed and has_text_positions and only_text and real.any():
        inputs["position_ids"] = offsets.view_as(real)
        inputs.pop("attention_mask", None)  # and with a mask
        if len(real) == 1 and real.all():
            return known
        return _moved(known, real, reals_before[:-1], (1, int(reals_before[-1])), padded=False)

    _notify_of_unpacking(model)
    # A sample of one token has nothing to score, and padding that repeats a position makes many of them.
    has_row = lengths > 1
    rows = (has_row.cumsum(0) - 1).clamp(min=0)
    shape = max(int(has_row.sum()), 1), max(int(lengths.max()), 1)
    moves = real & has_row[sample].view_as(real)
    return _moved(known, moves, rows[sample] * shape[1] + offsets, shape, padded=True)


def _sample_starts(real: Tensor, inputs: dict[str, Any], cu_seqlens: Any) -> Tensor:
    """bool [B, S]: on at the start of each row, and of each sample that is packed after another."""
    starts = torch.zeros_like(real)
    starts[:, 0] = True
    if isinstance(cu_seqlens, Tensor) and cu_seqlens.dim() == 1 and is_integer(cu_seqlens.dtype):
        # The mixin reports bad boundaries, on every rank. Until then they only have to be in range.
        starts.view(-1)[cu_seqlens.to(real.device).long() % real.numel()] = True
        return starts

    positions, numbers = inputs.get("position_ids"), inputs.get("seq_idx")
    mask = inputs.get("attention_mask")
    if numbers is None and mask is not None and (mask > 1).any():  # Some collators number the samples in it.
        numbers = mask
    if positions is not None and positions.dim() == 3:  # Qwen-VL's: the first of four is the text's
        positions = positions[0] if len(positions) == 4 else None
    marks = numbers if numbers is not None else positions
    if marks is None:
        return starts
    marks = marks.to(real.device).expand_as(real)[real]
    is_new = marks.diff() != 0 if numbers is not None else marks.diff() <= 0
    places = real.flatten().nonzero()[:, 0]
    in_same_row = (places // real.shape[1]).diff() == 0
    starts.view(-1)[places[1:][is_new & in_same_row]] = True
    return starts


def _moved(batch: Batch, moves: Tensor, places: Tensor, shape: tuple[int, int], padded: bool) -> Batch:
    """Puts each token that `moves` at its place in a flattened batch of that shape. The rest of it is 0."""
    taken = moves.flatten().nonzero()[:, 0]
    places = places[taken]

    def move(values: Tensor) -> Tensor:
        """[B, S, ...] to [*shape, ...]."""
        tokens = values.flatten(0, 1)[taken.to(values.device)]
        empty = tokens.new_zeros(shape[0] * shape[1], *tokens.shape[1:])
        return empty.index_copy(0, places.to(values.device), tokens).unflatten(0, shape)

    inputs = {name: value for name, value in batch.inputs.items() if name not in _BOUNDS}
    for name, value in inputs.items():
        if not isinstance(value, Tensor):
            continue
        if name == "position_ids":  # [B, S] or [1, S], or one of those for each rotary axis
            by_axis = value.expand(*value.shape[:-2], *moves.shape).reshape(-1, *moves.shape)
            inputs[name] = torch.stack([move(axis) for axis in by_axis]).view(*value.shape[:-2], *shape)
        elif name.endswith(_PER_TOKEN_SUFFIXES) and value.shape[:2] == moves.shape:
            inputs[name] = move(value)
    if padded:
        inputs["attention_mask"] = move(moves.long())
    # Places rise in row-major order, so the running maximum is that of the last token that moved.
    sources = places.new_zeros(moves.numel()).index_copy(0, taken, places).cummax(0).values
    return dataclasses.replace(batch, inputs=inputs, shape=shape, sources=sources.view_as(moves))


def _keeps_packed_samples_apart(model: nn.Module, device: torch.device) -> bool:
    inner, head = find_head(model)
    config = inner.config.get_text_config()
    # Layers that work by chunks or blocks could pass a trial that is shorter than one.
    if not set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}:
        return False
    if "position_ids" not in inspect.signature(inner.forward).parameters:
        return False
    verdicts = _KEEPS_APART.setdefault(inner, {})
    implementation = getattr(config, "_attn_implementation", None)
    if implementation not in verdicts:
        verdicts[implementation] = _repeats_a_packed_sample(model, head, device)
    return verdicts[implementation]


def _repeats_a_packed_sample(model: nn.Module, head: nn.Module, device: torch.device) -> bool:
    """Whether a sample has the same hidden states at the end of a pack as it has alone."""
    ids = torch.tensor([[2, 3, 4, 5, 6, 7, 2, 3]], device=device)
    positions = torch.tensor([[0, 1, 0, 1, 2, 3, 0, 1]], device=device)
    seen: list[Any] = []
    hook = head.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments[:1]))
    with hook, torch.no_grad(), without_dropout(model):
        model(input_ids=ids, use_cache=False)
        model(input_ids=ids, position_ids=positions, use_cache=False)
    torch.clear_autocast_cache()  # or the real call would reuse casts of the weights that have no gradient
    if [hidden.shape[:2] for hidden in seen] != [ids.shape] * 2:
        return False
    plain, packed = (hidden.full_tensor() if is_dtensor(hidden) else hidden for hidden in seen)
    alone, last = plain[0, :2].float(), packed[0, -2:].float()
    tolerance = max(torch.finfo(plain.dtype).eps, 1e-5)  # Rounding may differ with a row's place.
    return bool((alone - last).norm() <= tolerance * alone.norm())


def _notify_of_unpacking(model: nn.Module) -> None:
    inner, _ = find_head(model)
    warn_once(
        inner,
        f"{type(inner).__name__} is not known to keep these packed samples apart, so each runs in a row "
        "of its own, padded to the longest. The results are right, but packing saves no time or memory.",
        stacklevel=2,
    )
