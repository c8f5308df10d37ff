"""Lets vLLM 0.35.0's CUDA wheel run on a CPU. Import it before anything else from vLLM.

It selects vLLM's CPU runner that needs no Triton, and puts torch in place of that runner's compiled helpers:
attention, the batch's bookkeeping, the random draw and the min_tokens mask. The penalties, the temperature,
the filters, the logprobs, the ranks and the kept sets are vLLM's own.

Run as a script, it is the `vllm` command.
"""

import functools
from unittest import mock

import torch
import vllm.triton_utils
from vllm.platforms.cpu import CpuPlatform

check_config = CpuPlatform.check_and_update_config.__func__


def check_as_if_with_triton(cls, config):
    """On x86 the check insists on triton-cpu, which this runner does not use."""
    with mock.patch.object(vllm.triton_utils, "HAS_TRITON", True):
        check_config(cls, config)


CpuPlatform.check_and_update_config = classmethod(check_as_if_with_triton)
CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda cls: True)
torch.ops._C.init_cpu_memory_env = lambda *_: None
torch.ops._C.silu_and_mul = None  # looked up, and never called

from vllm import _cpu_ops  # noqa: E402
from vllm.model_executor.custom_op import CustomOp  # noqa: E402

CustomOp.dispatch_forward = lambda self, *_, **__: self.forward_native


def replaces(function):
    setattr(_cpu_ops, function.__name__, function)


def spans(requests, starts):
    """For each row of the batch: its number, its entry in `requests`, and where its tokens start and stop."""
    return zip(range(len(requests)), requests.tolist(), starts.tolist(), starts[1:].tolist(), strict=False)


@replaces
def cpu_attn_get_scheduler_metadata(**_):
    return None


@replaces
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    used, size = slots >= 0, key_cache.shape[2]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots[used] // size, :, slots[used] % size] = new[: len(used)][used]


@replaces
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, scale=scale, enable_gqa=True)
    blocks = block_table[:, : -(-int(seq_lens.max()) // key_cache.shape[2])].long()
    key, value = (cache[blocks].transpose(1, 2).flatten(2, 3) for cache in (key_cache, value_cache))
    if len(query) == len(seq_lens):  # one token for each request
        live = torch.arange(key.shape[2]) < seq_lens[:, None]
        output.copy_(attend(query[:, :, None], key, value, live[:, None, None])[:, :, 0])
        return
    for row, length, start, stop in spans(seq_lens, query_start_loc):
        causal = torch.arange(length) <= torch.arange(length - (stop - start), length)[:, None]
        seen = (part[row, None, :, :length] for part in (key, value))
        output[start:stop] = attend(query[start:stop].transpose(0, 1)[None], *seen, causal)[0].transpose(0, 1)


@replaces
def gather_block_table_cpu(table, out, requests, sizes, _):
    for row, request in enumerate(requests.tolist()):
        out[row, : sizes[request]] = table[request, : sizes[request]]


@replaces
def compute_slot_mapping_cpu(table, out, requests, starts, positions, size, enabled, padding):
    out.fill_(padding)
    for _, request, start, stop in spans(requests, starts):
        at = positions[start:stop]
        out[start:stop] = table[request, at // size] * size + at % size


@replaces
def prepare_prefill_inputs_cpu(ids, following, requests, starts, tokens, prompt_lengths, done):
    for _, request, start, stop in spans(requests, starts):
        if done[request] < prompt_lengths[request]:
            end = int(done[request]) + stop - start
            ids[start:stop] = tokens[request, done[request] : end]
            following.view(-1)[request] = tokens[request, end] if end < prompt_lengths[request] else 0


@replaces
def prepare_pos_seq_lens_cpu(requests, starts, done, positions, lengths):
    lengths[len(requests) :] = 0
    for row, request, start, stop in spans(requests, starts):
        lengths[row] = done[request] + stop - start
        positions[start:stop] = done[request] + torch.arange(stop - start)


@replaces
def combine_sampled_and_draft_tokens_cpu(ids, requests, last, starts, lengths, prompt_lengths, *_):
    for row, request, _, stop in spans(requests, starts):
        if lengths[row] > prompt_lengths[request]:
            ids[stop - 1] = last.view(-1)[request]
    return starts[1 : len(requests) + 1].long() - 1


@replaces
def post_update_cpu(requests, done, last, counts, sampled, num_sampled, num_rejected, starts, tokens, totals):
    for row, request, start, stop in spans(requests, starts):
        if request < 0:
            continue
        if num_sampled[row]:
            last[request] = tokens[request, totals[request]] = token = int(sampled[row, 0])
            totals[request] += 1
            if counts is not None:
                counts[request, token] += 1
        done[request] += stop - start - num_rejected[row]


@replaces
def get_prompt_logprobs_token_ids_cpu(count, starts, requests, done, tokens):
    rows = [tokens[at, done[at] + 1 :][: stop - start] for _, at, start, stop in spans(requests, starts)]
    return torch.cat(rows).long()


@replaces
def apply_logit_bias_cpu(
    logits,
    requests,
    positions,
    num_allowed,
    allowed,
    num_biased,
    biased,
    biases,
    shortest,
    num_stops,
    restore,
    stops,
    *_,
):
    for row, request in enumerate(requests.tolist()):
        assert not num_allowed[request] and not num_biased[request], "this stands in for min_tokens alone"
        if positions[row] + 1 < shortest[request]:
            logits[row, stops[request, : num_stops[request]].long()] = -torch.inf


@replaces
def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, *_):
    tokens = logits.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        if temperatures[request] > 0:
            seed = (int(seeds[request]) * 1000003 + int(positions[row])) % 2**63
            generator = torch.Generator().manual_seed(seed)
            tokens[row] = logits[row].double().softmax(-1).multinomial(1, generator=generator)
    return tokens


if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
