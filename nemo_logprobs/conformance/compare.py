"""Compares gathered results, on the CPU, with `reference.py` and the documented accuracy."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..sampling import IGNORE_INDEX, OFF, Sampling, setting
from .cases import Case


class Mismatch(AssertionError):
    """A result is not the one that the definition gives."""


def compare_token_logprobs(
    case: Case, outputs: Mapping[str, Tensor], gradient: Tensor, upstream: Mapping[str, Tensor]
) -> None:
    """Check the outputs, and the gradient that came of sending `upstream` back through those it names."""
    rows = _Rows(case, case.targets)
    fewest, most = (kept.sum(1) for kept in rows.band())
    num_kept = outputs["num_kept"][rows.scored].clamp(fewest, most)
    expect("num_kept", outputs["num_kept"], rows.spread(num_kept, ignored=0, broken=0))

    # A kept set is a prefix of the row's order, so its size says which of the permitted sets it is.
    prefix = Sampling(temperature=rows.settings["temperature"], top_k=num_kept, keep_top_k_ties=False)
    wanted = reference.token_logprobs(rows.logits, case.targets[rows.scored], prefix, case.outside)
    expect("in_support", outputs["in_support"], rows.spread(wanted.in_support, ignored=True, broken=False))
    for name in sorted(outputs.keys() - {"num_kept", "in_support"}):
        _expect_values(name, outputs[name], rows.spread(getattr(wanted, name)), case.logits.dtype)

    weights = [weight[rows.scored].double() for weight in upstream.values()]
    (exact,) = torch.autograd.grad([getattr(wanted, name) for name in upstream], rows.logits, weights)
    rows.expect_gradient(gradient, exact, torch.stack(weights).abs().sum(0)[:, None])


def compare_log_softmax(
    case: Case, output: Tensor, gradient: Tensor, upstream: Tensor, *, with_targets: bool = True
) -> None:
    """Check a whole distribution and its gradient, both of which may include padding."""
    rows, vocab_size = _Rows(case, case.targets if with_targets else None), case.logits.shape[-1]
    output, padding = output[..., :vocab_size], output[..., vocab_size:][rows.scored]
    expect("log_softmax of padding", padding, torch.full_like(padding, -math.inf))

    fewest, most = rows.band()
    kept = fewest | (most & (output[rows.scored] > -math.inf))
    wanted = reference.log_softmax(rows.logits, rows.sampling, kept)
    _expect_values("log_softmax", output, rows.spread(wanted), case.logits.dtype)

    weights = upstream[rows.scored].double().where(kept, 0)
    (exact,) = torch.autograd.grad(wanted, rows.logits, weights)
    rows.expect_gradient(gradient, exact, weights.abs().amax(1, True) + weights.sum(1, True).abs())


def compare_answers(case: Case, results: Mapping[str, Tensor]) -> None:
    """Check the worked answers, which are given to six decimals."""
    for name in sorted(case.answers.keys() & results.keys()):
        wanted = torch.tensor(case.answers[name], dtype=torch.float64)
        rounding = torch.finfo(case.logits.dtype).eps / 2 if name == "gradient" else 0
        expect(f"the worked example's {name}", results[name], wanted, 1e-5 + rounding * wanted.abs())


def expect(name: str, actual: Tensor, wanted: Tensor, tolerance: Tensor | float = 0.0) -> None:
    """Raise unless the two agree. An infinity or a NaN agrees only with itself."""
    if actual.shape != wanted.shape:
        raise Mismatch(f"{name} has shape {list(actual.shape)}, expected {list(wanted.shape)}")
    close = wanted.isfinite() & ((actual.double() - wanted.double()).abs() <= tolerance)
    wrong = ~(close | (actual == wanted) | (actual.isnan() & wanted.isnan()))
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        allowed = torch.as_tensor(tolerance).expand(wrong.shape)[at].nan_to_num(0, 0).item()
        raise Mismatch(
            f"{name}{list(at)} is {actual[at].item()}, expected {wanted[at].item()} within {allowed:.2g} "
            f"({int(wrong.sum())} of {wrong.numel()} elements are wrong)"
        )


def _expect_values(name: str, actual: Tensor, wanted: Tensor, logits_dtype: torch.dtype) -> None:
    dtype = torch.promote_types(logits_dtype, torch.float32)
    if actual.dtype != dtype:
        raise Mismatch(f"{name} is {actual.dtype}, expected {dtype}")
    wanted = wanted.clamp(min=torch.finfo(dtype).min).where(wanted.isfinite(), wanted)  # Overflow saturates.
    wanted = wanted.masked_fill(wanted > torch.finfo(dtype).max, math.inf)  # Only a logsumexp can be so high.
    absolute, relative = (1e-7, 1e-7) if dtype == torch.float64 else (1e-5, 1e-6)
    expect(name, actual, wanted, absolute + relative * wanted.abs())


class _Rows:
    """The rows of a case that are neither ignored nor broken, which are all that the reference takes."""

    def __init__(self, case: Case, targets: Tensor | None) -> None:
        logits, shape = case.logits, case.logits.shape[:-1]
        ignored = torch.zeros(shape, dtype=torch.bool) if targets is None else targets == IGNORE_INDEX
        self.broken = ~ignored & ~logits.double().amax(-1).isfinite()
        self.scored = ~ignored & ~self.broken
        self.logits = logits.detach()[self.scored].double().requires_grad_()
        self.targets = None if targets is None else targets[self.scored]
        self.settings: dict[str, Any] = {}
        for name in OFF:
            dtype = torch.int64 if name == "top_k" else torch.float64
            values = torch.as_tensor(setting(case.sampling, name), dtype=dtype)
            self.settings[name] = values.expand(shape)[self.scored]
        self.sampling = dataclasses.replace(case.sampling, **self.settings)

    def band(self) -> list[Tensor]:
        """The smallest and the largest kept set that the rounding of top-p's masses permits."""
        p, margin = self.settings["top_p"], 1e-6 + self.logits.shape[1] * 2.0**-41
        edges = (p - margin).clamp(min=1e-300).where(p < 1, 1), (p + margin).clamp(max=1)
        samplings = [dataclasses.replace(self.sampling, top_p=edge) for edge in edges]
        return [reference.kept_mask(self.logits, sampling, self.targets) for sampling in samplings]

    def spread(self, values: Tensor, ignored: float = 0, broken: float = math.nan) -> Tensor:
        """Back to the case's shape, with the other rows filled in."""
        result = values.new_full((*self.scored.shape, *values.shape[1:]), ignored)
        result[self.scored], result[self.broken] = values.detach(), broken
        return result

    def expect_gradient(self, actual: Tensor, exact: Tensor, upstream: Tensor) -> None:
        """Within 1e-5 of the upstream gradient over the temperature, then rounded to nearest."""
        vocab_size, info = exact.shape[1], torch.finfo(actual.dtype)
        actual, padding = actual[..., :vocab_size], actual[..., vocab_size:][~self.broken]
        expect("gradient of padding", padding, torch.zeros_like(padding))
        temperature = self.settings["temperature"][:, None]
        slack = 1e-5 * upstream / temperature.where(temperature > 0, 1)
        lowest, highest = (self.spread((exact + side).to(actual.dtype)) for side in (-slack, slack))
        rounds_from_within = (lowest <= actual) & (actual <= highest)
        tolerance = self.spread(slack + info.eps / 2 * exact.abs())
        expect("gradient", actual, actual.double().where(rounds_from_within, self.spread(exact)), tolerance)
