"""`model_logprobs` under DDP, FSDP2 and tensor parallelism gives what the dense model does on one process."""

import copy
import warnings

import pytest
import torch
from tiny_models import dense_logprobs, tiny_model, with_lora
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from nemo_logprobs import Sampling
from nemo_logprobs.compat.transformers import model_logprobs

pytestmark = pytest.mark.sizes(2)

FILTERS = Sampling(temperature=0.7, top_p=0.9)
IDS = torch.randint(3, 90, (4, 9), generator=torch.Generator().manual_seed(0))
MASK = torch.arange(9) >= torch.tensor([[2], [5], [9], [9]])  # The second data-parallel rank scores nothing.


def require_dense(wrapped, model, dense, rows=slice(None), share=1, tolerance=1e-5):
    """For two steps, since a wrapper's state carries over. `share` is this rank's of the batch's gradient."""
    for sampling, mask in ((FILTERS, MASK), (Sampling(), MASK.roll(1, 0))):
        for each in (model, dense):
            each.zero_grad()
        layout, expected = {}, dense_logprobs(dense, IDS, sampling, mask)
        if not sampling.top_p:  # Each row is padded on the left, and holds two samples.
            parts = [dense_logprobs(dense, IDS[:, part], sampling) for part in (slice(1, 4), slice(4, 9))]
            expected = torch.cat([torch.zeros(4, 1), *parts], 1) * mask
            positions, real = torch.tensor([[0, 0, 1, 2, 0, 1, 2, 3, 4]]), torch.arange(9).expand(4, 9) > 0
            layout = {"position_ids": positions, "attention_mask": real[rows]}
        arguments = {"token_mask": mask[rows], "model_inputs": layout}
        (expected.sum() * share).backward()
        with torch.no_grad():
            old = model_logprobs(wrapped, IDS[rows], sampling, **arguments).logprobs
        out = model_logprobs(wrapped, IDS[rows], sampling, **arguments, entropy=True)
        out.logprobs.mul_(mask[rows]).sum().backward()
        assert torch.equal(old, out.logprobs)
        torch.testing.assert_close(out.logprobs, expected[rows], rtol=0, atol=2 * tolerance)
        for (name, ours), theirs in zip(model.named_parameters(), dense.parameters(), strict=True):
            if theirs.requires_grad:
                found = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
                most = tolerance * max(theirs.grad.abs().max().item(), 1)
                torch.testing.assert_close(
                    found, theirs.grad.float(), rtol=0, atol=most, msg=f"{name}: {{}}".format
                )


def refuses_on_all_ranks(model, rank):
    """Rank 1's mistakes, which are found before the model runs."""
    mistakes = {"of type list": {"input_ids": IDS.tolist()}, "Pass a Sampling": {"sampling": 0.9}}
    mistakes |= {"has labels": {"model_inputs": {"labels": IDS}}, "top_p is not an option": {"top_p": 0.9}}
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            model_logprobs(model, **{"input_ids": IDS} | (mistake if rank == 1 else {}))


def data_parallel(group, how):
    warnings.filterwarnings("ignore", module="peft")
    warnings.filterwarnings("ignore", "The fused head can't")
    mesh, own = DeviceMesh.from_group(group, "cpu"), slice(2 * group.rank(), 2 * group.rank() + 2)
    model = tiny_model("granite", logits_scaling=6.0, tie_word_embeddings="tied" in how).requires_grad_()
    wrapped = model = with_lora(model, use_dora="DoRA" in how) if "LoRA" in how else model
    dense, options = copy.deepcopy(model), {"mesh": mesh, "reshard_after_forward": True}
    if "bfloat16" in how:
        for each in dense.parameters():
            each.data = each.data.bfloat16()
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16)
    if "DDP" in how:
        wrapped = DistributedDataParallel(model, process_group=group, find_unused_parameters="unused" in how)
    else:
        head = model.get_output_embeddings()
        units = [head.lora_A["default"], head.lora_B["default"]] if "adapters" in how else []
        for unit in (*units, *[head] * ("head" in how), *model.get_decoder().layers, model):
            fully_shard(unit, **options)
    require_dense(wrapped, model, dense, own, share=0.5, tolerance=0.05 if "bfloat16" in how else 1e-5)


@pytest.mark.parametrize(
    "how",
    [
        "DDP, tied",
        "DDP that finds unused parameters, LoRA",
        "FSDP, tied",
        "FSDP, tied, bfloat16",
        "FSDP with the head apart",
        "FSDP, LoRA",
        "FSDP, LoRA with DoRA, which is not fused",
        "FSDP with the head and its adapters apart, LoRA",
    ],
)
def test_data_parallel(pool, size, how):
    pool.run(size, data_parallel, how)


OUTPUTS = {
    "gathered": {"output_layouts": Replicate()},
    "a DTensor": {"output_layouts": Shard(-1), "use_local_output": False},
    "plain shards": {},
}


def split_head(group, kind, output, **options):
    model = tiny_model(kind, tie_word_embeddings=False, **options).requires_grad_()
    dense = copy.deepcopy(model)
    parallelize_module(model.lm_head, DeviceMesh.from_group(group, "cpu"), ColwiseParallel(**OUTPUTS[output]))
    return model, dense


def torchs_plan(group, output):
    kind, options = ("phi", {}) if output == "plain shards" else ("gemma2", {"head_dim": 8})
    # torch can't gather uneven plain shards' gradients.
    model, dense = split_head(group, kind, output, vocab_size=101 + (output != "a DTensor"), **options)
    require_dense(model, model, dense)


@pytest.mark.parametrize("output", OUTPUTS)
def test_torchs_tensor_parallelism(pool, size, output):
    pool.run(size, torchs_plan, output)


def transformers_plan(_, path, fsdp_size):
    import transformers

    load = transformers.AutoModelForCausalLM.from_pretrained
    plan = transformers.distributed.DistributedConfig(tp_size=4 // fsdp_size, fsdp_size=fsdp_size)
    model = load(path, distributed_config=plan)
    assert Shard(0) in model.lm_head.weight.placements
    refuses_on_all_ranks(model, torch.distributed.get_rank())
    require_dense(model, model, load(path))


@pytest.mark.sizes(4)
@pytest.mark.parametrize("fsdp_size", [1, 2])
def test_transformers_own_plan(pool, size, tmp_path, fsdp_size):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    tiny_model("cohere", vocab_size=104, **heads).save_pretrained(tmp_path)
    pool.run(pool.size, transformers_plan, str(tmp_path), fsdp_size)


def refusals(group):
    model, _ = split_head(group, "llama", "plain shards", vocab_size=102)
    refuses_on_all_ranks(model, group.rank())
    model.register_forward_hook(lambda _, __, out: type(out)(logits=out.logits * (1 + group.rank())))
    with pytest.raises(
        ValueError, match="LlamaForCausalLM: On rank 1 of the tensor-parallel group"
    ) as caught:
        model_logprobs(model, IDS)

    model = tiny_model().requires_grad_()
    dense = copy.deepcopy(model)
    fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
    refuses_on_all_ranks(model, group.rank())
    for message, options in (("times 2", {"logit_scale": 2}), ("token_mask", {"token_mask": MASK[0]})):
        with pytest.raises(ValueError, match=message):
            model_logprobs(model, IDS, **options)
    require_dense(model, model, dense)  # FSDP is still in working order.
    return str(caught.value)


def test_every_rank_refuses(pool, size):
    assert len(set(pool.run(size, refusals))) == 1
