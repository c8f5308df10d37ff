"""A transformers model that gives each rank its own columns of the logits, a few rows at a time."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from ...config.checkpoint import Checkpoint
from ...config.values import Setting
from ...rollouts.pretrained import load_model

_CACHE_NAMES = ("cache", "past_key_values")  # transformers renamed it


def load(name: str, dtype: torch.dtype, device: torch.device, trust_remote_code: bool = False) -> Any:
    """The whole model on the host, to run on `device`."""
    transformers.logging.disable_progress_bar()
    model = load_model(name, dtype, trust_remote_code)
    if device.type == "cpu" and dtype != torch.float32:
        for layer in model.modules():
            if type(layer) is nn.Linear:
                layer.forward = functools.partial(_widened_linear, layer)  # type: ignore[method-assign]
    return model.eval().requires_grad_(False)


def _widened_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    """A 16-bit matmul as on a GPU: accumulated in float32, rounded once. A CPU's own is often slow."""
    bias = None if layer.bias is None else layer.bias.float()
    return nn.functional.linear(x.float(), layer.weight.float(), bias).to(x.dtype)


class ShardedModel:
    """With a group, the head is sharded over the vocabulary, and with `shard_body` every layer's weights too.

    The logits come out of the model's own `forward`, so whatever follows the head there, such as a scale
    or a soft cap, is applied to the shards. A model for which that goes wrong is refused. Without a group,
    a model that is on `device` already is left as it was.
    """

    def __init__(
        self,
        model: Any,
        device: torch.device,
        group: ProcessGroup | None = None,
        shard_body: bool = False,
        trust_remote_code: bool = False,
    ) -> None:
        self._options = group, shard_body, trust_remote_code  # for `other`
        self.model, self.head, self.device = model, model.get_output_embeddings(), device
        if self.head is None:
            raise ValueError(f"{type(model).__name__} has no output head. Pass a causal language model.")
        config = model.config.get_text_config()
        name = model.name_or_path  # empty for a model that was made in memory
        self.checkpoint = Checkpoint(Setting(name, "the model")) if name else None
        self.dtype: torch.dtype = model.dtype
        self.vocab_size: int = config.vocab_size
        self.max_length: int | None = getattr(config, "max_position_embeddings", None)
        self.mesh = None if group is None else DeviceMesh.from_group(group, device.type)
        if self.mesh is not None and shard_body:
            self._shard_body()
        if group is not None or model.device != device:  # a user's model may be spread over several
            model.to(device)

        # Check on a few tokens that the sharded head gives the whole model's logits.
        probe = torch.arange(8, device=device)[None] * self.vocab_size // 8
        everywhere = torch.ones_like(probe, dtype=torch.bool)
        whole = model(input_ids=probe, attention_mask=everywhere.long(), use_cache=False).logits[0]
        whole = whole.to(device)
        width = -(-whole.shape[1] // (1 if group is None else group.size()))
        start = 0 if group is None else min(width * group.rank(), whole.shape[1])
        self.place = {"group": group, "vocab_start": start, "vocab_size": self.vocab_size}
        try:
            if self.mesh is not None:
                self._shard_head()
            (own,) = self.logits(probe, everywhere, max_rows=len(whole))
            rounding = max(torch.finfo(self.dtype).eps * 2, 1e-5) * whole.nan_to_num(0, 0, 0).abs().max()
            expected = whole[:, start : start + width]
            torch.testing.assert_close(own, expected, rtol=0, atol=rounding.item(), equal_nan=True)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"{type(model).__name__} is not supported: with its head sharded it does not give its own "
                f"logits ({cause}). The head must be one linear layer, followed only by elementwise steps."
            ) from error

    @contextlib.contextmanager
    def other(self, name: str) -> Iterator[ShardedModel]:
        """Another checkpoint, in this one's dtype and on its ranks, which all call. It is freed on exit."""
        group, shard_body, trusted = self._options
        other = ShardedModel(load(name, self.dtype, self.device, trusted), self.device, group, shard_body)
        try:
            yield other
        finally:
            del other.model, other.head
            gc.collect()  # hooks make cycles
            torch.cuda.empty_cache()

    def _shard_body(self) -> None:
        """FSDP gathers a layer only while it runs, which suits any architecture and any number of ranks."""
        from torch.distributed.fsdp import fully_shard

        for name, whole in list(self.head.named_parameters()):  # untied, since it is sharded in its own way
            setattr(self.head, name, nn.Parameter(whole.detach(), requires_grad=False))
        for layer in [self.model.get_input_embeddings(), *_layers(self.model)]:
            if any(True for _ in layer.parameters()):
                fully_shard(layer, mesh=self.mesh)
                layer.register_forward_hook(lambda module, *_: module.reshard())

    def _shard_head(self) -> None:
        # The head gets new parameters, cut from the loaded ones. An embedding that was tied to it keeps the
        # whole matrix, and as nothing is trained here the two stay equal.
        for name, whole in list(self.head.named_parameters()):
            shard = distribute_tensor(whole.detach(), self.mesh, [Shard(0)], src_data_rank=None)
            setattr(self.head, name, nn.Parameter(shard, requires_grad=False))

    def logits(
        self, ids: Tensor, wanted: Tensor, max_rows: int, cache: dict[str, Any] | None = None
    ) -> Iterator[Tensor]:
        """This rank's columns at the `wanted` places of ids padded with -1, `max_rows` rows at a time.

        `cache` is for one sequence: it starts empty, and carries the KV cache from each call to the next.
        """
        chunks: list[Tensor] = []

        def next_chunk(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            if not chunks:
                chunks.extend(inputs[0][wanted.to(inputs[0].device)].split(max_rows))
            chunk = chunks.pop(0)[None]
            return chunk if self.mesh is None else DTensor.from_local(chunk, self.mesh, [Replicate()])

        def forward(ids: Tensor, cache: dict[str, Any] | None = None) -> Tensor:
            with self.head.register_forward_pre_hook(next_chunk):
                if cache is None:
                    mask = (ids >= 0).long()
                    out = self.model(input_ids=ids.clamp(min=0), attention_mask=mask, use_cache=False)
                else:
                    out = self.model(input_ids=ids, use_cache=True, **cache)
                    name = next((name for name in _CACHE_NAMES if name in out), None)
                    if name is None:
                        raise NotImplementedError("the model returns no KV cache")
                    cache[name] = out[name]
            if self.mesh is None:
                return out.logits[0].to(self.device)
            return out.logits.redistribute(self.mesh, [Shard(2)]).to_local()[0]

        yield forward(ids, cache)
        while chunks:  # run one dummy token: the hook swaps in the next chunk's hidden states at the head
            yield forward(ids[:1, :1])


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _layers(child)
