"""PPO steps by verl's own config, workers and V1 trainer. Ray, TransferQueue and the sampler are left out."""

import contextlib
import functools
import importlib.machinery
import pathlib
import sys
import types
from unittest import mock

import hydra
import ray
import tokenizers
import torch
import transformers
import verl
from omegaconf import OmegaConf
from tiny_models import tiny_model
from verl.trainer.ppo.core_algos import FixedKLController
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.utils.padding import left_right_2_no_padding, response_from_nested

from nemo_logprobs import Sampling, reference

TOKENS, PROMPT, RESPONSE = 48, 4, 6
FILTERS = {"rollout.temperature": 0.7, "rollout.top_p": 0.9}
KL_IN_REWARD = {"actor.use_kl_loss": False}
SGLANG, RAW = {"rollout.name": "sglang"}, {"rollout.logprobs_mode": "raw_logprobs"}
ADAPTER = {"model.external_lib": "nemo_logprobs.compat.verl"}
_RESPONSES = ("responses", "response_mask", "rollout_log_probs", "advantages", "drawn", "squares")
_CALLS = [("actor_rollout_wg", "compute_log_prob"), ("actor_rollout_wg", "update_actor")]
_CALLS += [("ref_policy_wg", "compute_ref_log_prob")]
_UNFUSED_FORWARD = transformers.LlamaForCausalLM.forward  # use_fused_kernels replaces it in the class
# The subclass that Ray runs. It copies the methods now, before any external_lib is imported.
_RayWorker = ray.remote(ActorRolloutRefWorker).__ray_actor_class__


def _transfer_queue():
    """The real one needs a Ray cluster. This has its calls, over one TensorDict."""
    module = mock.MagicMock(__name__="transfer_queue", KVBatchMeta=type("KVBatchMeta", (), {}))
    module.__spec__ = importlib.machinery.ModuleSpec("transfer_queue", None)

    def kv_batch_get(keys, partition_id, select_fields=None):
        return module.data.select(*select_fields, strict=False)

    def kv_batch_put(keys, partition_id, fields):
        module.data.update(fields)
        return module.meta

    module.kv_batch_get, module.kv_batch_put = kv_batch_get, kv_batch_put
    module.meta = mock.MagicMock(keys=[f"{row}_0_0" for row in range(4)])
    module.meta.__len__.return_value = 4
    return module


QUEUE = sys.modules["transfer_queue"] = _transfer_queue()
PPOTrainer = importlib.import_module("verl.trainer.ppo.v1.trainer_base").PPOTrainer


def checkpoint(folder, width=TOKENS, **options):
    words = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(TOKENS - 3))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<pad>")
    )
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    tiny_model(vocab_size=width, pad_token_id=0, **options).save_pretrained(folder)
    return str(folder)


@functools.cache
def _stock_config(engine):
    folder = pathlib.Path(verl.__file__).parent / "trainer/config"
    with hydra.initialize_config_dir(str(folder), version_base=None):
        return hydra.compose("ppo_trainer", [f"model_engine={engine}"])


def configure(model, settings, engine="dp"):
    """`settings` are under actor_rollout_ref."""
    defaults = {"model.path": model, "model.override_config": {"attn_implementation": "sdpa"}}
    defaults |= {"model.enable_gradient_checkpointing": False, "rollout.name": "vllm"}
    defaults |= {"actor.use_kl_loss": True, "actor.kl_loss_coef": 0.04, "actor.ppo_mini_batch_size": 4}
    defaults |= {"actor.ppo_micro_batch_size_per_gpu": 2, "rollout.log_prob_micro_batch_size_per_gpu": 2}
    defaults |= {"ref.log_prob_micro_batch_size_per_gpu": 2, "model.use_fused_kernels": False}
    defaults["model.fused_kernel_options.impl_backend"] = "torch"  # so that stock needs no GPU
    dynamic = ("actor.use_dynamic_bsz", "ref.log_prob_use_dynamic_bsz", "rollout.log_prob_use_dynamic_bsz")
    defaults |= dict.fromkeys(dynamic, False)  # so that there are two microbatches
    if engine == "dp":
        defaults |= {"actor.optim.optimizer": "SGD", "actor.optim.lr": 0.05, "actor.optim.clip_grad": 1e9}
        defaults["actor.optim.weight_decay"] = 0.0
        for role in ("actor", "ref"):
            defaults |= {f"{role}.strategy": "fsdp2", f"{role}.fsdp_config.use_torch_compile": False}
            defaults[f"{role}.fsdp_config.mixed_precision"] = {"param_dtype": "fp32"}
    config = OmegaConf.create(OmegaConf.to_container(_stock_config(engine)))
    for key, value in (defaults | settings).items():
        OmegaConf.update(config.actor_rollout_ref, key, value, force_add=True)
    return config


@contextlib.contextmanager
def _without_adapter():
    """As if it had not been imported."""
    watched = {name: vars(ActorRolloutRefWorker).get(name) for name in ("actor", "ref")}
    for name in filter(watched.get, watched):
        delattr(ActorRolloutRefWorker, name)
    try:
        yield
    finally:
        for name in filter(watched.get, watched):
            setattr(ActorRolloutRefWorker, name, watched[name])


def _collected(method, data):
    """Every rank here is a driver too, and gets rank 0's result, as Ray would give it."""
    torch.distributed.broadcast_object_list(result := [method(data)])
    return result[0]


class Run:
    """The trainer's steps, calling this process's workers where it would call Ray's."""

    banned = ()  # the ids that `sample` never draws, and puts in each prompt

    def __init__(self, model, settings, engine="dp", distillation=None):
        transformers.LlamaForCausalLM.forward = _UNFUSED_FORWARD
        self.config = configure(model, settings, engine)
        if distillation:
            teachers = {"teacher_model": {"model_path": model, "inference": {"name": "vllm"}}}
            given = {"enabled": True, "distillation_loss": distillation, "teacher_models": teachers}
            self.config.distillation.merge_with(given | {"n_gpus_per_node": 2, "nnodes": 1})
        self.ref_in_actor = self.config.actor_rollout_ref.model.lora_rank > 0
        self.distillation_config = omega_conf_to_dataclass(self.config.distillation)
        with contextlib.nullcontext() if ADAPTER.keys() <= settings.keys() else _without_adapter():
            self.actor_rollout_wg = self._worker("actor")
            self.ref_policy_wg = None if self.ref_in_actor else self._worker("ref")
        self.forward = transformers.LlamaForCausalLM.forward
        self.engine = self.actor_rollout_wg.actor.engine
        self.module = self.engine.module[0] if engine == "megatron" else self.engine.module
        self.gradients, self.loss_config = [], self.actor_rollout_wg.loss_fn.keywords["config"]
        self.engine.optimizer.register_step_pre_hook(self._keep_gradient)

    def _worker(self, role):
        torch.manual_seed(0)
        worker = _RayWorker(self.config.actor_rollout_ref, role, self.config.distillation)
        worker.init_model()
        for name in ("compute_log_prob", "compute_ref_log_prob", "update_actor"):
            setattr(worker, name, functools.partial(_collected, getattr(worker, name)))
        return worker

    def _keep_gradient(self, *_):
        parts = [p.grad for p in self.module.parameters() if p.grad is not None]
        self.gradients.append(torch.cat([getattr(g, "to_local", g.clone)().flatten() for g in parts]))

    def perturb(self):
        """Moves the actor away from the reference."""
        torch.manual_seed(1)
        for parameter in filter(lambda p: p.requires_grad, self.module.parameters()):
            local = getattr(parameter.data, "to_local", lambda p=parameter: p.data)()
            local += 0.05 * torch.randn_like(local)

    def logits(self, ids):
        """Whole, and from the model alone."""
        places = torch.arange(ids.shape[1])[None]
        with torch.no_grad():
            if self.engine.engine_config.strategy == "megatron":
                unfused = getattr(self.module, "forward_backup", self.module.forward)
                with mock.patch.object(self.module, "forward", unfused):
                    return self.module(input_ids=ids, position_ids=places, runtime_gather_output=True)[0]
            with mock.patch.object(transformers.LlamaForCausalLM, "forward", _UNFUSED_FORWARD):
                return self.module(input_ids=ids, position_ids=places, use_cache=False).logits[0]

    def sample(self, seed):
        """Four sequences of different lengths, drawn from the reference implementation's distribution."""
        rollout, random = self.config.actor_rollout_ref.rollout, torch.Generator().manual_seed(seed)
        sampling = Sampling(temperature=rollout.temperature, top_k=rollout.top_k, top_p=rollout.top_p)
        ids, present = torch.zeros(2, 4, PROMPT + RESPONSE, dtype=torch.long)
        logprobs, squares, tempered, raw = torch.zeros(4, 4, RESPONSE)
        for row, (start, length) in enumerate([(0, RESPONSE), (2, 3), (3, 5), (1, 2)]):
            ids[row, start:PROMPT] = torch.randint(3, TOKENS, (PROMPT - start,), generator=random)
            if self.banned:
                ids[row, PROMPT - 1] = self.banned[0]
            present[row, start : PROMPT + length] = 1
            for step in range(length):
                last = self.logits(ids[row : row + 1, start : PROMPT + step])[-1:, :TOKENS].double()
                last[:, self.banned] = -torch.inf
                rows = reference.log_softmax(last, sampling, reference.kept_mask(last, sampling))[0]
                ids[row, PROMPT + step] = token = rows.exp().multinomial(1, generator=random)[0]
                logprobs[row, step], squares[row, step] = rows[token], (2 * rows).exp().sum()
                tempered[row, step] = (last[0] / rollout.temperature).log_softmax(0)[token]
                raw[row, step] = last[0].log_softmax(0)[token]
        tensors = {
            "input_ids": ids,
            "attention_mask": present,
            "position_ids": (present.cumsum(1) - 1).relu(),
        }
        tensors |= {"prompts": ids[:, :PROMPT], "responses": ids[:, PROMPT:]}
        tensors |= {"response_mask": present[:, PROMPT:], "drawn": logprobs, "squares": squares}
        if rollout.name == "sglang":
            logprobs = tempered
        tensors["rollout_log_probs"] = raw if rollout.logprobs_mode == "raw_logprobs" else logprobs
        tensors["advantages"] = torch.randn(4, 1, generator=random) * present[:, PROMPT:]
        meta = {"temperature": rollout.temperature, "global_token_num": present.sum(1).tolist()}
        return verl.DataProto.from_dict(tensors, meta_info=meta)

    def _enqueue(self, batch):
        """As the agent loop does: a nested tensor for each field."""
        data = left_right_2_no_padding(batch.batch.clone())
        present = data["attention_mask"].bool()
        data["rm_scores"] = torch.zeros_like(data["drawn"])
        for name in (*_RESPONSES, "prompts", "rm_scores"):
            mask = present[:, :PROMPT] if name == "prompts" else present[:, PROMPT:]
            rows = [row[on] for row, on in zip(data[name], mask, strict=True)]
            data[name] = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        del data["max_response_len"]
        tensordict_utils.assign_non_tensor_stack(data, "uid", list("aabb"))
        QUEUE.data, QUEUE.meta.extra_info = data, {}

    def _through_the_queue(self, method):
        def call(meta):
            given = QUEUE.data.copy()
            tensordict_utils.assign_non_tensor(given, **meta.extra_info)
            if "old_log_probs" not in given:  # Only RayPPOTrainer passes this setting on.
                wanted = self.config.actor_rollout_ref.actor.calculate_sum_pi_squared
                tensordict_utils.assign_non_tensor(given, calculate_sum_pi_squared=wanted)
            output = method(given)
            if "log_probs" not in output:  # an update
                return output
            return QUEUE.kv_batch_put(meta.keys, None, output.exclude("metrics"))

        return call

    def step(self, batch, bypass=False, last=PPOTrainer._update_actor):
        """The advantages are the batch's own. The result has the metrics, and each field's sampled tokens."""
        self._enqueue(batch)
        transformers.LlamaForCausalLM.forward = self.forward  # Another run may have replaced it.
        self.config.algorithm.rollout_correction.bypass_mode = bypass
        trainer = mock.Mock(config=self.config, ref_in_actor=self.ref_in_actor, use_critic=False)
        trainer.distillation_config, trainer.kl_ctrl_in_reward = (
            self.distillation_config,
            FixedKLController(1.0),
        )
        for group, name in _CALLS:
            method = getattr(getattr(self, group), name, None)
            setattr(getattr(trainer, group), name, self._through_the_queue(method))
        metrics = {}
        for step in (PPOTrainer._compute_old_log_prob, PPOTrainer._compute_ref_log_prob, last):
            step(trainer, QUEUE.meta, metrics)

        data = QUEUE.data
        if "sum_pi_squared" in data:
            data["sum_pi_squared"] = response_from_nested(data["sum_pi_squared"], data["response_mask"])
        sampled = {
            name: data[name].values() for name, value in data.items() if getattr(value, "is_nested", False)
        }
        ratio = (sampled["old_log_probs"] - sampled["drawn"]).exp()
        gradient = self.gradients[-1] if self.gradients else None
        return types.SimpleNamespace(
            **sampled, metrics=metrics, ratio_error=(ratio - 1).abs().max(), gradient=gradient
        )
