"""`compat.verl` inside the real verl, against verl's own results and against the reference's sampler."""

import importlib
import types

import pytest
import tensordict
import torch
import torch.distributed as dist
import transformers
from tiny_models import tiny_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from verl.workers.engine import EngineRegistry
from verl_on_cpu import megatron_without_bridge, on_two_ranks, process_group
from verl_runs import ADAPTER, FILTERS, PROMPT, RESPONSE, TOKENS, Run, checkpoint, configure

from nemo_logprobs import Sampling, reference

PADDED = {"model.use_remove_padding": False}
FSDP_PATHS = {
    "packed": {},
    "padded": PADDED,
    "fsdp1": {"actor.strategy": "fsdp", "ref.strategy": "fsdp"},
    "bucketed": {f"{role}.fsdp_config.pad_to_length": True for role in ("actor", "ref")},
    "lora": {"model.lora_rank": 2},
    "fused": {"model.use_fused_kernels": True},
    "fused-padded": {"model.use_fused_kernels": True, **PADDED},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@pytest.fixture
def one_rank(tmp_path):
    with process_group(tmp_path):
        yield


def assert_same_step(ours, stock, metrics=("loss", "kl_loss", "entropy_loss")):
    for name in metrics:
        assert ours.metrics[f"actor/{name}"] == pytest.approx(stock.metrics[f"actor/{name}"], abs=1e-5)
    assert stock.gradient.norm() > 1e-3
    torch.testing.assert_close(ours.gradient, stock.gradient, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(ours.entropys, stock.entropys)
    torch.testing.assert_close(ours.ref_log_prob, stock.ref_log_prob)


def without_advantage(batch):
    batch.batch["advantages"].zero_()
    return batch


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


@pytest.mark.parametrize("path", ["packed", "padded", "fused"])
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


def test_ids_beyond_the_tokenizer_are_left_out_as_in_verls_vllm(tmp_path, one_rank):
    ours = Run(checkpoint(tmp_path / "model", width=TOKENS + 16), FILTERS | ADAPTER)
    step = ours.step(ours.sample(0))
    assert step.ratio_error < 1e-4 and step.metrics["actor/kl_loss"] == 0


def test_a_batch_of_nested_tensors_as_the_v1_driver_sends(model, one_rank):
    from verl.workers.utils.padding import response_to_nested

    def nest(data):
        lengths = data["response_mask"].sum(1)
        mask = torch.nested.as_nested_tensor([torch.ones(n).long() for n in lengths], layout=torch.jagged)
        for name in ("ref_log_prob", "old_log_probs", "advantages", "response_mask"):
            data[name] = response_to_nested(data[name], mask)
        data["responses"] = response_to_nested(data["responses"], mask)
        prompts = [
            ids[on[:PROMPT].bool()] for ids, on in zip(data["prompts"], data["attention_mask"], strict=True)
        ]
        data["prompts"] = torch.nested.as_nested_tensor(prompts, layout=torch.jagged)
        del data["max_response_len"]
        return data

    steps = []
    for convert in (nest, lambda data: data):
        (ours := Run(model, FILTERS | ADAPTER)).perturb()
        update = ours.actor_rollout_wg.update_actor
        ours.actor_rollout_wg.update_actor = lambda data, f=convert, update=update: update(f(data))
        steps.append(ours.step(ours.sample(0)))
    assert_same_step(*steps, metrics=["loss", "kl_loss"])


def check_distillation(model, settings, engine, loss_mode):
    """With no advantage, a distillation loss that is backpropagated directly is all stock's."""
    top = 3 if loss_mode == "forward_kl_topk" else 1
    distillation = {"loss_mode": loss_mode, "topk": top, "use_policy_gradient": False}
    runs = [Run(model, FILTERS | settings | adapter, engine, distillation) for adapter in (ADAPTER, {})]
    batch = without_advantage(runs[0].sample(0))
    teacher = torch.randn(4, PROMPT + RESPONSE, TOKENS, generator=torch.Generator().manual_seed(0))
    batch.batch["teacher_logprobs"], batch.batch["teacher_ids"] = teacher.log_softmax(-1).topk(top)
    ours, stock = (run.step(batch) for run in runs)
    assert_same_step(ours, stock, metrics=["loss", "distillation/loss"])
    assert ours.ratio_error < 1e-4


@pytest.mark.parametrize("loss_mode", ["k3", "forward_kl_topk"])
def test_distillation_is_stocks(model, one_rank, loss_mode):
    check_distillation(model, {}, "dp", loss_mode)


def test_megatron_at_tp_2(model, tmp_path):
    def check():
        settings = PADDED | {f"{role}.megatron.tensor_model_parallel_size": 2 for role in ("actor", "ref")}
        with megatron_without_bridge():
            check_with_filters(model, settings, "megatron")
            check_with_no_filter(model, settings, "megatron")
            settings["actor.megatron.pad_bshd_to_minibatch_max"] = False  # verl's distillation fails with it
            check_distillation(model, settings, "megatron", "forward_kl_topk")
            with pytest.raises(ValueError, match="use_fused_kernels=False"):
                Run(model, FILTERS | ADAPTER | settings | {"model.use_fused_kernels": True}, "megatron")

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


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rollout.name": "sglang"}, "calculate_log_probs=False"),
        ({"rollout.logprobs_mode": "raw_logprobs"}, "logprobs_mode=processed_logprobs"),
        ({"rollout.top_p": 1.5}, "top_p"),
        ({"actor.use_kl_loss": False}, "use_kl_in_reward"),
        ({"actor.use_kl_loss": False, "model.lora_rank": 2}, "use_kl_in_reward"),
        (FSDP_PATHS["fused"] | {"model.lora_rank": 2, "model.target_modules": ["lm_head"]}, "the adapter of"),
    ],
)
def test_what_cannot_be_made_right_is_refused(model, one_rank, settings, message):
    with pytest.raises(ValueError, match=message):
        ours = Run(model, FILTERS | ADAPTER | settings)
        ours.step(ours.sample(0))


@pytest.mark.parametrize(
    ("part", "kind", "options"),
    [("scale", "granite", {"logits_scaling": 4.0}), ("soft cap", "gemma2", {}), ("bias", "phi", {})],
)
def test_what_else_the_fused_kernels_would_leave_out(part, kind, options):
    from nemo_logprobs.compat.verl.fsdp import _require_bare_head

    with pytest.raises(ValueError, match=f"leave out the {part} of"):
        _require_bare_head(tiny_model(kind, **options))


def test_an_engine_with_no_adapter_is_refused(model, one_rank, monkeypatch):
    engines = EngineRegistry._engines["language_model"]
    monkeypatch.setitem(engines, "fsdp_turbo", engines["fsdp2"])  # its own needs another package
    with pytest.raises(ValueError, match="strategy is fsdp_turbo"):
        Run(model, FILTERS | ADAPTER | {"actor.strategy": "fsdp_turbo"})


def test_the_driver_refuses_a_kl_in_the_reward_only_with_filters(model):
    importlib.import_module(ADAPTER["model.external_lib"])
    driver = Run.__new__(Run)
    driver.config = configure(model, {})
    driver.kl_ctrl_in_reward = controller = object()
    assert driver.kl_ctrl_in_reward is controller
    driver.config = configure(model, FILTERS)
    with pytest.raises(ValueError, match="use_kl_in_reward"):
        driver.kl_ctrl_in_reward  # noqa: B018
    with pytest.raises(ValueError, match="use_kl_in_reward"):
        driver.kl_ctrl_in_reward = controller


@pytest.mark.parametrize(
    "seam",
    [
        "verl.workers.engine_workers.ActorRolloutRefWorker.init_model",
        "verl.workers.utils.padding.no_padding_2_padding",
    ],
)
def test_a_moved_seam_changes_nothing(monkeypatch, seam):
    from verl.workers.engine_workers import ActorRolloutRefWorker

    from nemo_logprobs.compat.verl.workers import install

    monkeypatch.delattr(ActorRolloutRefWorker, "actor")
    monkeypatch.setattr(seam, lambda self: None)
    with pytest.raises(ImportError, match=r"verl 0\.9\.1"):
        install()
    assert not hasattr(ActorRolloutRefWorker, "actor")


def test_a_moved_seam_of_an_engine_stops_its_worker(model, one_rank, monkeypatch):
    seam = "verl.workers.engine.fsdp.FSDPEngineWithLMHead.prepare_model_outputs"
    monkeypatch.setattr(seam, lambda self, output: None)
    with pytest.raises(ImportError, match="prepare_model_outputs takes"):
        Run(model, FILTERS | ADAPTER)
