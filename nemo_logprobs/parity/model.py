"""A transformers model whose output head is sharded over the vocabulary."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor


def load(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    """The whole model, by its hub name or folder. Code that comes with a checkpoint is never run."""
    transformers.logging.disable_progress_bar()
    try:
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # the hub, safetensors and each architecture have error types of their own
        cause = str(error).strip().partition("\n")[0]
        if name.startswith(("/", ".", "~")) and not os.path.isdir(name):
            cause = "there is no such folder."
        raise ValueError(
            f"Cannot load the model {name!r}: {cause}\n"
            "Pass --model with the folder or hub name of a causal language model that transformers supports."
        ) from error
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(
            f"The checkpoint {name!r} lacks {len(missing)} of the model's weights, such as {missing[0]}, "
            "and they would be random. Pass --model with a complete checkpoint."
        )
    if device.type == "cpu" and dtype != torch.float32:
        for layer in model.modules():
            if type(layer) is nn.Linear:
                layer.forward = functools.partial(_widened_linear, layer)  # type: ignore[method-assign]
    return model.to(device).eval()


def _widened_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    """A 16-bit product as a GPU takes it, summed in float32 and rounded once. A CPU's own is often slow."""
    bias = None if layer.bias is None else layer.bias.float()
    return nn.functional.linear(x.float(), layer.weight.float(), bias).to(x.dtype)


class ShardedModel:
    """Every rank runs the whole body, and computes its own columns of the logits, as a DTensor.

    The logits come out of the model's own `forward`, so whatever follows the head there, such as a scale
    or a soft cap, is applied to the shards. A model for which that goes wrong is refused.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.head = model, model.get_output_embeddings()
        config = model.config.get_text_config()
        self.vocab_size: int = config.vocab_size
        self.max_length: int | None = getattr(config, "max_position_embeddings", None)
        self.mesh = init_device_mesh(model.device.type, (dist.get_world_size(),))

        probe = torch.arange(8, device=model.device)[None] * self.vocab_size // 8
        everywhere = torch.ones_like(probe, dtype=torch.bool)
        whole = model(input_ids=probe, attention_mask=everywhere.long(), use_cache=False).logits[0]
        try:
            self._shard_head()
            (sharded,) = self.logits(probe, everywhere, everywhere, max_rows=len(whole))
            rounding = max(torch.finfo(model.dtype).eps * 2, 1e-5) * whole.nan_to_num(0, 0, 0).abs().max()
            torch.testing.assert_close(
                sharded.full_tensor(), whole, rtol=0, atol=rounding.item(), equal_nan=True
            )
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"{type(model).__name__} is not supported: with its head sharded it does not give its own "
                f"logits ({cause}). The head must be one linear layer, followed only by elementwise steps."
            ) from error

    def _shard_head(self) -> None:
        # The head gets new parameters, cut from the loaded ones. An embedding that was tied to it keeps the
        # whole matrix, and as nothing is trained here the two stay equal.
        for name, whole in list(self.head.named_parameters()):
            shard = distribute_tensor(whole.detach(), self.mesh, [Shard(0)], src_data_rank=None)
            setattr(self.head, name, nn.Parameter(shard, requires_grad=False))

    def logits(self, ids: Tensor, present: Tensor, wanted: Tensor, max_rows: int) -> Iterator[DTensor]:
        """The logits at the `wanted` positions of a [batch, length] input, `max_rows` rows at a time."""
        chunks: list[Tensor] = []

        def next_chunk(_: nn.Module, inputs: tuple[Tensor]) -> DTensor:
            if not chunks:
                chunks.extend(inputs[0][wanted].split(max_rows))
            return DTensor.from_local(chunks.pop(0)[None], self.mesh, [Replicate()])

        with self.head.register_forward_pre_hook(next_chunk):
            yield self.model(input_ids=ids, attention_mask=present.long(), use_cache=False).logits[0]
            while chunks:  # a pass over one token carries the next chunk through the end of `forward`
                yield self.model(input_ids=ids[:1, :1], use_cache=False).logits[0]
