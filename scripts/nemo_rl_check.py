"""Trains a step with NeMo RL's own `Policy` in a local Ray instance, before and after `install()`.

    tests/hosts/install.sh verl    # for Ray and Hydra
    PYTHONPATH=.venv-hosts/verl:CHECKOUT .venv/bin/python scripts/nemo_rl_check.py

CHECKOUT is a clone of NeMo RL. It prints the largest errors against the reference, and fails if one of ours
is over 1e-4. It needs no GPU, and stays on loopback.
"""

import contextlib
import importlib
import inspect
import os
import pathlib
import sys
import tempfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

# Ray reads these as it is imported. Without the first, it finds its address by a socket to a public server.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
os.environ.update(RAY_ENABLE_AUTO_CONNECT="0")  # or a Policy's __del__ would start a Ray with its defaults
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo")

import nemo_rl_on_cpu
import ray
import torch
import transformers
from torch import Tensor

from nemo_logprobs import Sampling, reference
from nemo_logprobs.compat.nemo_rl import install

# SGLang measures top-p on the whole row. A worker knows that only if the driver's description reached it.
GENERATION = {"backend": "sglang", "temperature": 0.7, "top_k": 8, "top_p": 0.8}
DRAWN = Sampling(temperature=0.7, top_k=8, top_p=0.8, top_p_first=True, keep_top_p_ties=True)
VOCAB, BATCH, LENGTH, KL_PENALTY = 32, 2, 12, 0.1


def nemo(module: str) -> Any:
    return importlib.import_module(f"nemo_rl.{module}")


@contextlib.contextmanager
def local_ray(folder: str) -> Iterator[None]:
    paths = [str(pathlib.Path(path).resolve()) for path in sys.path]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    nemo_rl_on_cpu.prepare()
    # The API server asks the clouds' metadata addresses where it is, even with no dashboard or usage stats.
    mock.patch("ray._private.node.Node.start_api_server").start()
    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},  # or on a TPU machine Ray would ask a metadata address about it
        include_dashboard=False,
        object_store_memory=200_000_000,
        runtime_env={"worker_process_setup_hook": "nemo_rl_on_cpu.prepare"},
        _temp_dir=folder,
    )
    try:
        yield
    finally:
        ray.shutdown()


def policy_config(model: str) -> dict[str, Any]:
    """NeMo RL's first example, for its v1 DTensor worker, which needs no other project."""
    from omegaconf import OmegaConf

    configs = nemo("utils.config")
    configs.register_omegaconf_resolvers()
    checkout = pathlib.Path(configs.__file__).parents[2]
    config = configs.load_config(checkout / "examples/configs/grpo_math_1B.yaml")
    sizes = {"train_global_batch_size": BATCH, "train_micro_batch_size": 1, "logprob_batch_size": BATCH}
    config.policy.merge_with(sizes | {"model_name": model, "precision": "float32", "max_grad_norm": 1e9})
    config.policy.generation.merge_with(GENERATION)
    config.policy.dtensor_cfg._v2 = config.policy.sequence_packing.enabled = False
    return OmegaConf.to_container(config.policy, resolve=True)


def expected(logits: Tensor, ids: Tensor) -> Any:
    """For the tokens after each sequence's first, flattened."""
    return reference.token_logprobs(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), DRAWN)


def batch_for(logits: Tensor, ids: Tensor) -> tuple[Any, Tensor]:
    """On policy, with another reference policy. Also the loss that NeMo RL's should be, for its gradient."""
    scores, generator = expected(logits, ids), torch.Generator().manual_seed(0)
    advantages, log_ratio = torch.randn(2, BATCH * (LENGTH - 1), generator=generator)
    other = scores.unfiltered_logprobs.detach() + 0.3 * log_ratio
    log_ratio = other - scores.unfiltered_logprobs
    ratio, kl_weight = (
        (each - each.detach()).exp() for each in (scores.logprobs, scores.unfiltered_logprobs)
    )
    loss = (KL_PENALTY * kl_weight * (log_ratio.exp() - log_ratio - 1) - advantages * ratio).mean()

    data = {
        "prev_logprobs": scores.logprobs,
        "generation_logprobs": scores.logprobs,
        "advantages": advantages,
    }
    data |= {"reference_policy_logprobs": other, "token_mask": torch.ones_like(other)}
    data = {k: torch.nn.functional.pad(v.detach().float().view(BATCH, -1), (1, 0)) for k, v in data.items()}
    data |= {"input_ids": ids, "input_lengths": torch.full([BATCH], LENGTH), "sample_mask": torch.ones(BATCH)}
    return nemo("distributed.batched_data_dict").BatchedDataDict(data), loss


def loss_function(**options: Any) -> Any:
    losses = nemo("algorithms.loss.loss_functions")
    config = losses.ClippedPGLossConfig(reference_policy_kl_penalty=KL_PENALTY)
    return losses.ClippedPGLossFn(config, **options)


def error(found: Tensor, wanted: Tensor) -> float:
    return float((found.flatten() - wanted.flatten()).detach().abs().max())


def gradient(loss: Tensor, model: torch.nn.Module) -> Tensor:
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


def run_policy(folder: str, ids: Tensor, installed: bool) -> dict[str, float]:
    """The ids are random, so most are outside the kept set."""
    dense = transformers.AutoModelForCausalLM.from_pretrained(folder)
    logits = dense(ids).logits
    scores, (data, loss) = expected(logits, ids), batch_for(logits, ids)

    # Every worker runs in this environment, and not in one that uv builds.
    environments = nemo("distributed.ray_actor_environment_registry").ACTOR_ENVIRONMENT_REGISTRY
    environments.update(dict.fromkeys(environments, sys.executable))
    cluster = nemo("distributed.virtual_cluster").RayVirtualCluster([1], use_gpus=False, name=str(installed))
    config, tokenizer = policy_config(folder), SimpleNamespace(pad_token_id=0, eos_token_id=1)
    policy = nemo("models.policy.lm_policy").Policy(cluster, config, tokenizer, name_prefix=str(installed))
    logprobs = policy.get_logprobs(data)["logprobs"][:, 1:]
    unfiltered = policy.get_reference_policy_logprobs(data)["reference_logprobs"][:, 1:]
    step = policy.train(data, loss_function())
    errors = {
        "v1 worker: logprobs": error(logprobs, scores.logprobs),
        "v1 worker: the reference's logprobs": error(unfiltered, scores.unfiltered_logprobs),
        "v1 worker: loss": error(step["loss"], loss),
        "v1 worker: the gradient's norm": error(step["grad_norm"], gradient(loss, dense).norm()),
    }
    worker = policy.worker_group.workers[0]
    errors |= ray.get(worker.__ray_call__.remote(run_other_backends, logits.detach(), ids, installed))
    policy.shutdown()
    cluster.shutdown()
    return errors


def run_other_backends(worker: Any, logits: Tensor, ids: Tensor, installed: bool) -> dict[str, float]:
    """Inside the worker's process. Those workers need a GPU, but the modules that they score in don't."""
    params, automodel = worker.sampling_params, nemo("models.automodel.train")
    processor = automodel.LogprobsPostProcessor({}, None, None, None, 1, sampling_params=params)
    tempered = automodel.apply_temperature_scaling(logits.clone(), params)
    inputs = SimpleNamespace(input_ids=ids, seq_len=LENGTH)
    found = processor(tempered, batch_for(logits, ids)[0], inputs, BATCH, LENGTH)[:, 1:]
    errors = {"v2's processor: logprobs": error(found, expected(logits, ids).logprobs)}

    processor.enable_seq_packing = True
    bounds = SimpleNamespace(cu_seqlens_q=torch.arange(BATCH + 1) * LENGTH)
    inputs = SimpleNamespace(input_ids=ids.view(1, -1), seq_len=ids.numel(), flash_attn_kwargs=bounds)
    found = processor(tempered.view(1, -1, VOCAB), batch_for(logits, ids)[0], inputs, BATCH, LENGTH)[:, 1:]
    errors["v2's processor, packed: logprobs"] = error(found, expected(logits, ids).logprobs)

    megatron, model = nemo("models.megatron.train"), megatron_model()
    step = megatron.forward_with_post_processing_fn
    flag = next(name for name in inspect.signature(step).parameters if "linear" in name)  # 0.7.0's differs
    positions, config = torch.arange(LENGTH).repeat(BATCH, 1), {"sequence_packing": {"enabled": False}}
    mask = (positions[0] > positions[0, :, None])[None, None]
    counts = {"global_valid_seqs": torch.tensor(BATCH), "global_valid_toks": torch.tensor(ids[:, 1:].numel())}
    logits = model(ids, positions, mask)
    data, loss = batch_for(logits, ids)
    wanted = gradient(loss, model)

    def run(processor: Any, fused: bool) -> Any:
        batch = nemo("models.megatron.data").ProcessedMicrobatch(data, ids, ids, mask, positions, None, None)
        output, finish = step(
            iter([batch]), model, processor, sampling_params=params, **counts, **{flag: fused}
        )
        return finish(output)

    for name, fused in {"Megatron": False, "Megatron, fused": True}.items():
        if fused and not installed:  # Stock refuses a filter with it.
            break
        with torch.no_grad():
            found = run(megatron.LogprobsPostProcessor(config, params, fused), fused)[1]["logprobs"][:, 1:]
        errors[f"{name}: logprobs"] = error(found, expected(logits, ids).logprobs)
        if fused and flag != "use_fused_linear_logprobs":  # 0.7.0 has it for SFT and DPO alone.
            break
        losses = loss_function(**({flag: True} if fused else {}))
        found = run(megatron.LossPostProcessor(losses, config, sampling_params=params), fused)[0]
        errors[f"{name}: gradient"] = error(gradient(found, model), wanted)
    return errors


def megatron_model() -> Any:
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel()
    mock.patch.object(tensor_parallel.get_cuda_rng_tracker(), "fork", contextlib.nullcontext).start()
    nemo("distributed.model_utils").patch_gpt_model_forward_for_linear_ce_fusion(chunk_size=4)
    sizes: dict[str, Any] = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
    config = TransformerConfig(**sizes, use_cpu_initialization=True, init_method_std=0.3)
    torch.manual_seed(0)
    return GPTModel(config, get_gpt_layer_local_spec(), VOCAB, LENGTH).eval()


def main() -> None:
    torch.manual_seed(0)
    ids = torch.randint(VOCAB, (BATCH, LENGTH))
    sizes: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCAB, num_hidden_layers=1, initializer_range=0.2, **sizes)
    with tempfile.TemporaryDirectory() as folder, local_ray(folder):
        transformers.LlamaForCausalLM(config).save_pretrained(model := f"{folder}/model")
        nemo("algorithms.grpo")  # as a driver does
        stock = run_policy(model, ids, installed=False)
        install()
        ours = run_policy(model, ids, installed=True)

    print(f"{'Largest error':40}{'stock':>10}{'install()':>10}")
    for name, value in ours.items():
        print(f"{name:40}{format(stock[name], '.1e') if name in stock else '':>10}{value:>10.1e}")
    if not all(value < 1e-4 for value in ours.values()):
        sys.exit("install() does not match the reference.")


if __name__ == "__main__":
    main()
