"""`compat.verl` inside the real verl, against verl's own results and against the reference's sampler."""

import contextlib
import importlib
import pathlib
import re
import sys
import types
from unittest import mock

import pytest
import tensordict
import torch
import torch.distributed as dist
import transformers
import verl
from tiny_models import tiny_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from verl.utils.tensordict_utils import get_tensordict
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead
from verl_checks import assert_same_step, check_distillation, without_advantage
from verl_on_cpu import megatron_without_bridge, on_two_ranks
from verl_runs import ADAPTER, FILTERS, PROMPT, TOKENS, Run, checkpoint, configure

from nemo_logprobs import Sampling, reference

PADDED = {"model.use_remove_padding": False}
SAMPLED = {"model.fused_kernel_options.sample_grad_below": 2**-7}
FSDP_PATHS = {
    "packed": {},
    "padded": PADDED,
    "fsdp1": {"actor.strategy": "fsdp", "ref.strategy": "fsdp"},
    "bucketed": {f"{role}.fsdp_config.pad_to_length": True for role in ("actor", "ref")},
    "lora": {"model.lora_rank": 2},
    "fused": {"model.use_fused_kernels": True},
    "fused-padded": {"model.use_fused_kernels": True, **PADDED},
}


def check_with_filters(model, settings, engine="dp"):
    """The guarantees at T=0.7 and p=0.9, with a KL term."""
    settings = (
        FILTERS | settings | {"actor.calculate_sum_pi_squared": "model.use_fused_kernels" not in settings}
    )
    ours, stock = (Run(model, settings | adapter, engine) for adapter in (ADAPTER, {}))

    first = ours.step(without_advantage(ours.sample(0)))
    assert first.metrics["actor/kl_loss"] == 0 and first.gradient.abs().max() == 0

    for run in (ours, stock):  # with no advantage, the KL and the entropy are the whole loss
        run.perturb()
        run.config.actor_rollout_ref.actor.entropy_coeff = vars(run.loss_config)["entropy_coeff"] = 0.1
    batch = without_advantage(ours.sample(1))
    assert_same_step(ours.step(batch), theirs := stock.step(batch))
    assert theirs.metrics["actor/kl_loss"] > 1e-4 and theirs.ratio_error > 0.05

    for seed in (2, 3):
        step = ours.step(ours.sample(seed))
        assert step.ratio_error < 1e-4 and abs(step.metrics["actor/ppo_kl"]) < 1e-5
        if settings["actor.calculate_sum_pi_squared"]:
            torch.testing.assert_close(step.sum_pi_squared, step.squares)


def check_with_no_filter(model, settings, engine="dp"):
    settings = settings | {"rollout.temperature": 0.7, "actor.entropy_coeff": 0.1}
    ours, stock = (Run(model, settings | adapter, engine) for adapter in (ADAPTER, {}))
    for seed in range(3):
        batch = ours.sample(seed)
        assert_same_step(ours.step(batch), stock.step(batch))


@pytest.mark.parametrize("path", FSDP_PATHS)
def test_fsdp_with_filters(model, one_rank, path):
    check_with_filters(model, FSDP_PATHS[path])


@pytest.mark.oldest
@pytest.mark.parametrize("path", ["packed", "fused"])
def test_fsdp_with_no_filter_trains_as_stock_does(model, one_rank, path):
    check_with_no_filter(model, FSDP_PATHS[path])


def test_the_policy_gradient_is_that_of_the_samplers_distribution(model, one_rank):
    ours = Run(model, FILTERS | ADAPTER | {"rollout.top_k": 5})
    batch, dense = ours.sample(0), transformers.AutoModelForCausalLM.from_pretrained(model)
    data = batch.batch
    logits = dense(**data.select("input_ids", "attention_mask", "position_ids")).logits[:, PROMPT - 1 : -1]
    sampling = Sampling(temperature=0.7, top_k=5, top_p=0.9)
    scores = reference.token_logprobs(logits.flatten(0, 1), data["responses"].flatten(), sampling)
    (-(scores.logprobs * data["advantages"].flatten()).sum() / data["response_mask"].sum()).backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in dense.parameters()])
    torch.testing.assert_close(ours.step(batch).gradient, expected, atol=1e-5, rtol=1e-4)


@contextlib.contextmanager
def vision_model():
    """Its processor names the ids that verl has vLLM ban."""
    processor = types.SimpleNamespace(image_token_id=7, video_token_id=30, chat_template="")
    with (
        mock.patch("verl.workers.config.model.hf_processor", lambda *args, **kwargs: processor),
        mock.patch.object(Run, "banned", (7, 30)),
    ):
        yield


def check_banned_ids(model, settings, engine="dp"):
    with vision_model():
        ours = Run(model, ADAPTER | settings | {"actor.entropy_coeff": 0.1}, engine)
        step = ours.step(ours.sample(0))
    assert step.ratio_error < 1e-4 and abs(step.metrics["actor/kl_loss"]) < 1e-7
    assert step.gradient.isfinite().all() and step.gradient.norm() > 1e-3


@pytest.mark.oldest
@pytest.mark.parametrize("settings", [FILTERS, PADDED, FILTERS | FSDP_PATHS["fused"]], ids=str)
def test_the_ids_that_verls_vllm_masks_are_left_out(tmp_path, one_rank, settings):
    """The head is untied, so FSDP2 shards it apart from the rest."""
    check_banned_ids(checkpoint(tmp_path / "model", width=TOKENS + 16), settings)


@pytest.mark.parametrize("loss_mode", ["k3", "forward_kl_topk"])
def test_distillation_is_stocks(model, one_rank, loss_mode):
    check_distillation(model, {}, "dp", loss_mode)


def cap_as_megatron_bridge_does(engine, cap=2.0):
    engine.tf_config.final_logit_softcapping = cap
    engine.module[0].output_layer.register_forward_hook(
        lambda _layer, _inputs, output: ((output[0] / cap).tanh() * cap, output[1])
    )


@pytest.mark.oldest
def test_megatron_at_tp_2(model, tmp_path):
    def check():
        settings = PADDED | {f"{role}.megatron.tensor_model_parallel_size": 2 for role in ("actor", "ref")}
        with megatron_without_bridge():
            check_with_filters(model, settings, "megatron")
            check_with_no_filter(model, settings, "megatron")
            settings["actor.megatron.pad_bshd_to_minibatch_max"] = False  # verl's distillation fails with it
            check_distillation(model, settings, "megatron", "forward_kl_topk")
            check_banned_ids(model, FILTERS | settings, "megatron")

            fused = settings | {"model.use_fused_kernels": True, "model.use_remove_padding": True}
            check_banned_ids(model, FILTERS | fused, "megatron")
            common = FILTERS | ADAPTER | {"actor.entropy_coeff": 0.1}
            runs = [Run(model, common | each, "megatron") for each in (fused, settings)]
            for run in runs:
                run.perturb()
                for worker in (run.actor_rollout_wg.actor, run.ref_policy_wg.ref):
                    cap_as_megatron_bridge_does(worker.engine)
            batch = runs[0].sample(0)
            assert_same_step(*(run.step(batch) for run in runs))

    on_two_ranks(check, tmp_path)


def test_ulysses_and_sharded_logits_on_two_ranks(tmp_path):
    model = checkpoint(tmp_path / "model", num_hidden_layers=0)  # Ulysses attention needs flash-attn

    def check():
        split = {f"{role}.fsdp_config.ulysses_sequence_parallel_size": 2 for role in ("actor", "ref")}
        whole = {f"{role}.fsdp_config.wrap_policy.disable": True for role in ("actor", "ref")}
        check_with_filters(model, whole | split | {"actor.ulysses_sequence_parallel_size": 2})

        ours, mesh = Run(model, FILTERS | ADAPTER | whole), init_device_mesh("cpu", (2,))
        torch.manual_seed(0)
        logits, ids = torch.randn(1, 7, TOKENS), torch.randint(TOKENS, (7,))
        batch = torch.nested.as_nested_tensor([ids], layout=torch.jagged)
        batch = tensordict.TensorDict({"input_ids": batch}, [1])
        given = {"input_ids_rmpad_rolled": ids, "temperature_rmpad": torch.full((7,), 0.7), "pad_size": 0}

        def score(logits):
            output = types.SimpleNamespace(logits=logits)
            return ours.engine.prepare_model_outputs(output, given, batch, None)["log_probs"].values()

        sharded = distribute_tensor(logits, mesh, [Shard(2)])
        with CommDebugMode() as communication:
            assert torch.equal(score(sharded), score(logits))
        assert torch.ops.c10d_functional.all_gather_into_tensor not in communication.get_comm_counts()
        with CommDebugMode() as communication:  # which is what a gather of the logits would show as
            sharded.full_tensor()
        assert torch.ops.c10d_functional.all_gather_into_tensor in communication.get_comm_counts()
        dist.barrier()

    on_two_ranks(check, tmp_path)


def test_the_fused_head_can_sample_its_gradient(model, one_rank):
    runs = [Run(model, ADAPTER | FSDP_PATHS["fused"] | each) for each in ({}, SAMPLED)]
    batch = runs[0].sample(0)
    exact, sampled = (run.step(batch) for run in runs)
    torch.testing.assert_close(sampled.old_log_probs, exact.old_log_probs)
    assert 1e-4 < (sampled.gradient - exact.gradient).norm() / exact.gradient.norm() < 0.2


@pytest.mark.parametrize(
    ("settings", "message"), [({"rollout.top_p": 1.5}, "top_p"), (SAMPLED, "use_fused_kernels=True")]
)
def test_a_bad_setting_is_refused(model, one_rank, settings, message):
    with pytest.raises(ValueError, match=message):
        Run(model, ADAPTER | settings)


@pytest.mark.parametrize(
    ("kind", "options", "settings"),
    [
        ("granite", {"logits_scaling": 4.0}, {}),
        ("gemma2", {"final_logit_softcapping": 1.0}, {}),
        ("phi", {}, {}),
        ("llama", {"tie_word_embeddings": True}, {"model.lora_rank": 2, "model.target_modules": ["lm_head"]}),
    ],
    ids=["scale", "soft cap", "bias", "lora"],
)
def test_a_fused_head_has_what_verls_leaves_out(tmp_path, one_rank, monkeypatch, kind, options, settings):
    model = checkpoint(tmp_path / "model", kind=kind, **options)
    cls = type(tiny_model(kind))
    monkeypatch.setattr(cls, "forward", cls.forward)  # use_fused_kernels replaces it
    steps, batch = [], None
    with vision_model() if kind == "gemma2" else contextlib.nullcontext():
        for path in ("packed", "fused"):
            (run := Run(model, FILTERS | ADAPTER | settings | FSDP_PATHS[path])).perturb()
            batch = run.sample(0) if batch is None else batch
            steps.append(run.step(batch))
    assert_same_step(*steps, metrics=["loss", "kl_loss"])
    assert steps[1].ratio_error < 1e-4


@pytest.mark.parametrize(
    "seam",
    [
        "verl.workers.engine_workers.ActorRolloutRefWorker.init_model",
        "verl.workers.utils.losses.kl_penalty",
    ],
)
def test_a_moved_seam_changes_nothing(monkeypatch, seam):
    from verl.workers.engine_workers import ActorRolloutRefWorker

    from nemo_logprobs.compat.verl.workers import install

    monkeypatch.delattr(ActorRolloutRefWorker, "actor")
    monkeypatch.setattr(seam, lambda **given: given["logprob"])
    with pytest.raises(ImportError, match=r"verl 0\.9\.1 or"):
        install()
    assert not hasattr(ActorRolloutRefWorker, "actor")


def test_a_moved_seam_of_an_engine_stops_its_worker(model, one_rank, monkeypatch):
    monkeypatch.delattr("verl.workers.engine.fsdp.FSDPEngineWithLMHead.prepare_model_outputs")
    with pytest.raises(ImportError, match="prepare_model_outputs cannot be loaded"):
        Run(model, FILTERS | ADAPTER)


def test_a_subclass_keeps_its_own_outputs_and_new_arguments(model, one_rank, monkeypatch):
    """As VeOmni's engine has, and as a later release may."""
    engines, seen = EngineRegistry._engines["language_model"], []

    class Engine(FSDPEngineWithLMHead):
        def forward_backward_batch(self, data, loss_function, new=0, forward_only=False):
            return super().forward_backward_batch(data, loss_function, forward_only)

        def prepare_model_outputs(self, *args, **kwargs):
            seen.append(outputs := super().prepare_model_outputs(*args, **kwargs))
            return outputs

    monkeypatch.setitem(engines, "fsdp2", dict.fromkeys(engines["fsdp2"], Engine))
    ours = Run(model, FILTERS | ADAPTER)
    assert ours.step(ours.sample(0)).ratio_error < 1e-4 and "unfiltered_log_probs" in seen[0]


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("name", ["Automodel", "TorchTitan"])
def test_the_outputs_of_engines_whose_packages_need_a_gpu(model, name, packed):
    """verl's own `prepare_model_inputs` for each, with the packages that they import mocked."""
    from nemo_logprobs.compat.verl.workers import _adapt

    source = pathlib.Path(verl.__file__).parent / "workers/engine" / name.lower()
    text = "".join(file.read_text() for file in source.glob("*.py"))
    absent = re.findall(r"^from ((?:torchtitan|nemo_automodel)\S*)", text, re.MULTILINE)
    loader = type("BaseDataLoader", (), {"Config": object})
    with (
        mock.patch.dict(sys.modules, {module: mock.MagicMock(BaseDataLoader=loader) for module in absent}),
        mock.patch.object(EngineRegistry, "_engines", {}),
    ):
        module = importlib.import_module(f"verl.workers.engine.{name.lower()}.transformer_impl")
        engine = object.__new__(getattr(module, f"{name}EngineWithLMHead"))
        engine.model_config = types.SimpleNamespace(tokenizer=None)
        engine.engine_config = types.SimpleNamespace(attn_type="sdpa", attn_implementation="sdpa")
        engine.engine_config.pad_to_length, engine.engine_config.pad_to_length_bucket = True, 6
        engine.parallel_dims = types.SimpleNamespace(cp_enabled=False)
        _adapt(engine, "actor", configure(model, FILTERS).actor_rollout_ref)
    module.get_attention_masks = mock.Mock()

    ids = torch.nested.nested_tensor([torch.tensor([1, 2, 3]), torch.tensor([4, 5])], layout=torch.jagged)
    tensors = {"input_ids": ids, "position_ids": ids, "loss_mask": ids}
    batch = get_tensordict(tensors, {"temperature": 0.7, "use_remove_padding": packed})
    rows = torch.randn(6, TOKENS, generator=torch.Generator().manual_seed(0))
    given = engine.prepare_model_inputs(batch)[-1]
    logits = rows[None, : 5 + given.get("pad_size", 0)] if packed else rows.view(2, 3, -1)
    found = engine.prepare_model_outputs(logits, given, batch)
    expected = reference.token_logprobs(rows[:5], ids.values().roll(-1), Sampling(temperature=0.7, top_p=0.9))
    torch.testing.assert_close(found["log_probs"].values(), expected.logprobs.float())


def test_an_unknown_engine_is_refused_only_with_filters(model):
    from nemo_logprobs.compat.verl.workers import _adapt

    engine = mock.Mock(model_config=types.SimpleNamespace(tokenizer=None))
    _adapt(engine, "actor", configure(model, {}).actor_rollout_ref)
    with pytest.raises(ValueError, match="does not derive from one of verl's own"):
        _adapt(engine, "actor", configure(model, FILTERS).actor_rollout_ref)
