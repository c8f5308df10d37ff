"""Lets vLLM 0.9.2's CUDA wheel run on a CPU. Import it before anything else from vLLM.

It selects the CPU platform, and replaces the compiled paged attention with torch. The scheduler, the model
and the whole sampler are vLLM's own.
"""

import torch
import vllm.platforms

vllm.platforms.builtin_platform_plugins["cpu"] = lambda: "vllm.platforms.cpu.CpuPlatform"
vllm.platforms._current_platform = None

from vllm.attention.ops.ipex_attn import _PagedAttention  # noqa: E402
from vllm.model_executor.custom_op import CustomOp  # noqa: E402


def split(cache, heads, size, *_):
    return tuple(half.view(len(half), -1, heads, size) for half in cache)


def write(key, value, key_cache, value_cache, slots, *_):
    key_cache.flatten(0, 1)[slots.flatten().long()] = key
    value_cache.flatten(0, 1)[slots.flatten().long()] = value


def decode(out, query, key_cache, value_cache, blocks, lengths, longest, cache_dtype, heads, scale, *_):
    key, value = (cache[blocks.long()].flatten(1, 2).transpose(1, 2) for cache in (key_cache, value_cache))
    live = torch.arange(key.shape[2]) < lengths[:, None]
    key, value = (part.masked_fill(~live[:, None, :, None], 0) for part in (key, value))
    attended = torch.nn.functional.scaled_dot_product_attention(
        query[:, :, None], key, value, live[:, None, None], scale=scale, enable_gqa=True
    )
    out.copy_(attended[:, :, 0])


CustomOp.dispatch_forward = lambda self: self.forward_native
torch.ops._C.silu_and_mul = None  # looked up, and never called
_PagedAttention.split_kv_cache = staticmethod(split)
_PagedAttention.write_to_paged_cache = staticmethod(write)
_PagedAttention.forward_decode = staticmethod(decode)
