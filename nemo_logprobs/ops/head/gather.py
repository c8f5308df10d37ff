"""The head's scorer for `linear_gather_logprobs`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...distributed.shard import Shard
from ...kernels.gather import Gathered, own_gradient, total_gradient
from ...kernels.indexing import put
from ...kernels.keys import FORMATS
from ...kernels.state import STATE_COLUMNS, Upstream, fields
from ...search import search
from .. import selection
from ..call import Call
from .listed import Listed
from .projection import Logits
from .scorer import PerOutput, PerRow, Rows, Scored, Scorer


class GatherScorer(Scorer):
    """Its state is a `Gathered`. Its one term is the normaliser's, at every token but the gathered ones."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.dtype, self.compute = call.logits.dtype, FORMATS[call.logits.dtype].compute

    def new_outputs(self, call: Call) -> PerOutput:
        assert call.ids is not None
        return [torch.zeros_like(call.ids, dtype=self.compute)]

    def new_state(self, call: Call, rows: int) -> PerRow:
        assert call.ids is not None
        new, count = call.ids.new_empty, call.ids.shape[1]
        return Gathered(
            new((rows, STATE_COLUMNS)), new((rows, count)), new((rows, count), dtype=torch.float64)
        )

    def score(self, call: Call, logits: Sequence[Logits], room: int, projects: bool) -> Scored:
        assert call.ids is not None
        kernels = self.backend(logits[0].dense, self.shard)
        out, _, gathered = selection.gather(kernels, search(kernels, call.query).state, call.ids)
        return Scored([out], gathered)

    def terms(self, is_listed: bool) -> list[int]:
        return [0]

    def coefficient(self, state: PerRow, upstream: PerOutput, term: int) -> Tensor | None:
        if upstream[0] is None:
            return None
        return total_gradient(Gathered(*state), upstream[0]).to(self.compute)

    def gradient(self, rows: Rows, upstream: PerOutput, out: Tensor) -> None:
        assert upstream[0] is not None
        kernels = self.backend(rows.logits[0].dense, self.shard)
        kernels.find_block_max()
        kernels.gather_gradient(Gathered(*rows.state), upstream[0], out)

    def term_gradient(self, rows: Rows, term: int, coefficient: Tensor, out: Tensor) -> None:
        state, columns, _ = rows.state
        self._of_normaliser(rows.logits[0].dense, state, coefficient, out)
        put(out, torch.arange(len(out), device=out.device), columns, out.new_zeros(columns.shape))

    def slab_gradient(
        self, logits: Sequence[Tensor], first: int, state: PerRow, upstream: PerOutput, out: Tensor
    ) -> None:
        self._of_normaliser(logits[0], state[0], self.coefficient(state, upstream, 0), out)

    def _of_normaliser(self, logits: Tensor, state: Tensor, total: Tensor | None, out: Tensor) -> None:
        kernels = self.backend(logits, Shard(0, logits.shape[1], None))
        kernels.visit_every_block()
        kernels.gradient(state, Upstream(total), out)

    def listed_gradient(
        self, state: PerRow, listed: Listed | None, upstream: PerOutput, with_terms: bool
    ) -> tuple[Listed, Tensor] | None:
        if upstream[0] is None:
            return None
        gathered = Gathered(*state)
        columns, logprobs, grad = own_gradient(gathered, upstream[0])
        is_repeat = columns.diff(dim=1, prepend=columns[:, :1] - 1) == 0
        row = fields(gathered.state)
        logits = (logprobs + row.log_mass[:, None]) * row.temperature[:, None] + row.peak[:, None]
        rows = torch.arange(len(columns), dtype=torch.int32, device=columns.device)[:, None].expand_as(
            columns
        )
        tokens = rows, columns.masked_fill(is_repeat, -1).int(), logits.to(self.dtype)
        return Listed(*(each.flatten() for each in tokens)), grad.flatten().to(self.compute)
