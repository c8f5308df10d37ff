"""Compares the fused head's arguments with what the model itself does, on a few made-up hidden states."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...distributed.dtensor import Layout, is_dtensor
from ...distributed.exchange import raise_on_all_ranks
from .head import LinearHead, Unsupported

MAGNITUDES = (0.25, 2.0, 16.0, 128.0)  # of the rows. Large ones show a soft cap even in an untrained model.
ROUNDINGS, LEAST_TOLERANCE = 3, 2e-3  # relative to a row's greatest logit. The least allows for TF32.


def probe_rows(hidden: Any, weight: Tensor) -> Tensor:
    """[1, rows, H], as the head takes them. They are the same on every rank, so all reach one verdict."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(1, len(MAGNITUDES), hidden.shape[-1], generator=generator, device="cpu")
    rows = (rows * rows.new_tensor(MAGNITUDES)[:, None]).to(weight.device, weight.dtype, non_blocking=True)
    return type(hidden).from_local(rows, hidden.device_mesh) if is_dtensor(hidden) else rows


@contextlib.contextmanager
def without_dropout(head: nn.Module) -> Iterator[None]:
    training = [each for each in head.modules() if each.training]
    try:
        for each in training:
            each.training = False
        yield
    finally:
        for each in training:
            each.training = True


class Expected(NamedTuple):
    """The logits that the fused head would give for the probe."""

    logits: Tensor  # float32 [rows, this rank's columns], without any padding
    tolerance: Tensor  # [rows, 1]
    start: int  # this rank's first id
    width: int  # the number of its columns, with padding
    sizes: range  # how many logits the model may give in a whole row
    group: Any
    steps: str  # in words

    def require(self, logits: Any) -> None:
        """Raises, on every rank of the group, unless these logits from the model are the same."""
        logits = logits.detach()
        logits = logits.full_tensor() if is_dtensor(logits) else logits
        with raise_on_all_ranks(self.group, "tensor-parallel", logits, {}):
            whole = logits.shape[-1] in self.sizes
            if logits.shape[:-1] != (1, len(MAGNITUDES)) or not (whole or logits.shape[-1] == self.width):
                raise Unsupported(
                    f"it gives logits of the shape {tuple(logits.shape)} where its head gives "
                    f"{(1, len(MAGNITUDES), self.sizes[-1])}. If it cuts off padding, pass vocab_size"
                )
            own = logits[0, :, self.start if whole else 0 :][:, : self.logits.shape[1]].to(self.logits)
            errors = (own - self.logits).abs().nan_to_num(torch.inf)
            # Where the product itself overflows, or a weight is NaN, there is nothing to compare.
            if (wrong := (errors > self.tolerance) & self.logits.isfinite()).any():
                row, column = wrong.nonzero()[0].tolist()
                raise Unsupported(
                    f"its own logits are not those of {self.steps}: on a test row, id {self.start + column} "
                    f"has {own[row, column]:.4g} in place of {self.logits[row, column]:.4g}. If it scales "
                    "or caps them in some other way, pass logit_scale or softcap"
                )


def expected(head: LinearHead, dtype: torch.dtype) -> Expected:
    """`head` has the probe as its input, and `dtype` is that of the model's own product."""
    hidden, weight, bias = (_local(each) for each in head[:3])
    product = nn.functional.linear(hidden[0], weight, bias)
    size, start, group = len(head.weight), 0, None
    if is_dtensor(head.weight):
        layout = Layout(head.weight.detach().T)  # type: ignore[arg-type]
        start, group = layout.start, layout.group
    used = min(head.vocab_size or size, size)
    logits = product[:, : max(used - start, 0)].float()

    scale, steps = head.logit_scale or 1, "a linear layer"
    greatest = nn.functional.pad(logits.nan_to_num(0, 0, 0).abs(), (0, 1)).amax(1, keepdim=True) * scale
    rounding = max(torch.finfo(each).eps for each in (dtype, product.dtype))
    if head.softcap is not None:
        logits, steps = (logits / head.softcap).tanh() * head.softcap, f"{steps}, capped at {head.softcap:g}"
    steps += "" if scale == 1 else f", times {scale:g}"
    tolerance = greatest * max(ROUNDINGS * rounding, LEAST_TOLERANCE)
    return Expected(logits * scale, tolerance, start, len(weight), range(used, size + 1), group, steps)


def _local(tensor: Any) -> Any:
    if tensor is None:
        return None
    tensor = tensor.detach()
    return tensor.to_local() if is_dtensor(tensor) else tensor
