"""`compat.trl.GRPOTrainer` inside the real TRL, against TRL's own and against what the sampler reported."""

import peft
import pytest
import torch
import trl
from snippets import run_snippets
from trl_runs import (
    FILTERS,
    SMALL_RUN,
    VLLM,
    assert_same_training,
    build,
    checkpoint,
    dumped,
    equal_reward,
    logged,
    perturb,
    prompts,
    ratio_error,
    rollout,
    train,
    use_mock_vllm,
    varied_reward,
)

from nemo_logprobs import Sampling, reference
from nemo_logprobs.compat.trl import GRPOTrainer, RLOOTrainer
from nemo_logprobs.parity import check_parity


def lora():
    return peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")


@pytest.mark.oldest
@pytest.mark.parametrize("adapter", [None, lora], ids=["full", "lora"])
def test_the_on_policy_ratio_is_1_where_stock_is_off(model, tmp_path, monkeypatch, adapter):
    use_mock_vllm(monkeypatch, replays=False)
    ours, stock = (
        train(cls, model, tmp_path, peft_config=adapter and adapter(), **VLLM, **FILTERS)
        for cls in (GRPOTrainer, trl.GRPOTrainer)
    )
    assert ratio_error(ours) < 1e-4 and ratio_error(stock) > 0.05
    assert logged(ours, "kl")[0] == 0 < logged(ours, "kl")[-1]
    assert logged(ours, "entropy")[0] == pytest.approx(logged(stock, "entropy")[0], abs=1e-5)
    assert max(logged(ours, "mismatch/max_abs_error")) < 1e-4
    assert all(0.9 <= mass < 1 for mass in logged(ours, "mismatch/kept_mass"))


@pytest.mark.parametrize("iterations", [1, 2])
@pytest.mark.parametrize("adapter", [None, lora], ids=["full", "lora"])
def test_with_no_advantage_the_kl_and_the_gradient_are_0(model, tmp_path, adapter, iterations):
    settings = {"peft_config": adapter and adapter(), "num_iterations": iterations, "max_steps": 2}
    ours = train(GRPOTrainer, model, tmp_path, equal_reward, None, **settings, **FILTERS)
    assert logged(ours, "kl") == [0, 0]
    assert [gradient.abs().max() for gradient in ours.gradients] == [0, 0]
    assert set(logged(ours, "mismatch/outside_rate")) == {0}


@pytest.mark.parametrize("kept_as", [pytest.param("model", marks=pytest.mark.oldest), "adapter"])
def test_under_filters_the_kl_and_entropy_terms_are_stocks(model, tmp_path, kept_as):
    """With no advantage they are the whole loss. The bias correction would bring in the ratio."""

    def run(cls):
        policy = model
        if kept_as == "adapter":  # TRL copies a given adapter to one named "ref"
            torch.manual_seed(0)
            policy = peft.get_peft_model(trl.trainer.utils.create_model_from_path(model), lora())
        settings = {"entropy_coef": 0.1, "use_bias_correction_kl": False, "beta": 1.0, "num_iterations": 2}
        trainer = build(cls, policy, tmp_path, equal_reward, top_entropy_quantile=0.5, **settings, **FILTERS)
        perturb(trainer.model)
        trainer.train()
        return trainer

    ours = run(GRPOTrainer)
    assert min(logged(ours, "kl")) > 1e-4
    assert_same_training(ours, run(trl.GRPOTrainer))


@pytest.mark.parametrize("is_on_policy", [True, False])
def test_the_bias_corrected_kl_has_the_gradient_of_the_expected_kl(model, tmp_path, is_on_policy):
    """The correction multiplies by the ratio, so that the gradient counts the change in what is sampled.

    That takes the sampler's ratio. Here a batch holds each kept token once, weighted by its probability.
    """
    sampling, prompt = Sampling(**FILTERS), torch.tensor([[4, 5, 6]])

    def error(cls):
        trainer = build(cls, model, tmp_path, beta=1.0, use_bias_correction_kl=True, **FILTERS)
        perturb(trainer.model)
        trainer.model.eval()
        logits, fixed = (one(prompt).logits[:, -1] for one in (trainer.model, trainer.ref_model))
        kept = reference.kept_mask(logits, sampling)
        drawn = reference.log_softmax(logits, sampling, kept)[kept]
        plain, fixed = ((one / 0.7).log_softmax(-1)[kept] for one in (logits, fixed.detach()))
        expected_kl = (drawn.exp() * ((fixed - plain).exp() - (fixed - plain) - 1)).sum()
        wanted = torch.autograd.grad(expected_kl, trainer.model.lm_head.weight)[0]

        old = drawn.detach() if is_on_policy else drawn.detach().mul(0.9).log_softmax(0)
        loss, one = 0, torch.ones(1, 1, dtype=torch.long)
        for at, token in enumerate(kept[0].nonzero()):
            batch = {"prompt_ids": prompt, "prompt_mask": torch.ones_like(prompt), "completion_mask": one}
            batch |= {"completion_ids": token[None], "advantages": torch.zeros(1)}
            batch |= {"num_items_in_batch": one.sum(), "ref_per_token_logps": fixed[at].view(1, 1)}
            if not is_on_policy:
                batch["old_per_token_logps"] = old[at].float().view(1, 1)
            loss += old[at].exp() * trainer.compute_loss(trainer.model, batch)
        got = torch.autograd.grad(loss, trainer.model.lm_head.weight)[0]
        return (got - wanted).norm() / wanted.norm()

    assert error(GRPOTrainer) < 1e-4 and error(trl.GRPOTrainer) > 0.01


@pytest.mark.parametrize(
    ("kind", "options", "settings"),
    [
        ("llama", {}, {"num_iterations": 2, "gradient_accumulation_steps": 3, "steps_per_generation": 2}),
        ("llama", {}, {"peft_config": lora, "gradient_checkpointing": True, "pad_to_multiple_of": 8}),
        ("llama", {}, {"peft_config": lambda: peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2)}),
        ("gemma2", {"head_dim": 8, "final_logit_softcapping": 3.0}, {"cast_lm_head_to_fp32": True}),
        ("granite", {"logits_scaling": 2.0}, {"loss_type": "cispo", "entropy_coef": 0.1}),
        ("phi", {}, {"importance_sampling_level": "sequence", "loss_type": "grpo"}),
        ("mixtral", {"num_local_experts": 3}, {"router_aux_loss_coef": 0.1}),
    ],
    ids=["off-policy", "lora", "prompt-tuning", "soft-cap", "scale", "bias", "router-loss"],
)
def test_with_no_filter_it_trains_as_stock_does(tmp_path, kind, options, settings):
    model = checkpoint(tmp_path / "model", kind, **options)

    def run(cls):
        made = {name: value() if callable(value) else value for name, value in settings.items()}
        return train(cls, model, tmp_path, rollout_func=None, temperature=0.7, **made)

    assert_same_training(run(GRPOTrainer), run(trl.GRPOTrainer))


def test_the_policy_gradient_is_that_of_the_samplers_distribution(model, tmp_path, monkeypatch):
    """Stock TRL gets it from the sampler's own sets, and ours without them."""
    settings = {"beta": 0, **VLLM, **FILTERS}
    use_mock_vllm(monkeypatch, replays=True)
    stock = train(trl.GRPOTrainer, model, tmp_path, **settings)
    use_mock_vllm(monkeypatch, replays=False)
    ours = train(GRPOTrainer, model, tmp_path, **settings)
    torch.testing.assert_close(ours.gradients, stock.gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("only_scored_rows", [False, True])
def test_kept_sets_are_replayed(model, tmp_path, monkeypatch, only_scored_rows):
    """The sampler keeps fewer tokens than the settings say, so only its sets can give its logprobs."""
    use_mock_vllm(monkeypatch, replays=True, narrower={"top_k": 3})
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda _: only_scored_rows)  # as on a GPU
    ours, stock = (train(cls, model, tmp_path, **VLLM, **FILTERS) for cls in (GRPOTrainer, trl.GRPOTrainer))
    assert ratio_error(ours) < 1e-4
    assert_same_training(ours, stock)


@pytest.mark.parametrize(("cls", "filters"), [(GRPOTrainer, FILTERS), (RLOOTrainer, {})])
def test_a_sampled_gradient_has_the_exact_loss_and_mean(model, tmp_path, cls, filters):
    """Under a filter it is the KL term that has a dense gradient."""
    trainer = build(cls, model, tmp_path, beta=1.0, sample_grad_below=0.1, **filters)
    perturb(trainer.model)
    torch.manual_seed(0)
    batch = trainer._generate_and_score_completions([{"prompt": "w1 w2"}] * 4)

    def step():
        loss = trainer.compute_loss(trainer.model, batch)
        return loss.item(), torch.autograd.grad(loss, trainer.model.lm_head.weight)[0]

    losses, gradients = zip(*(step() for _ in range(64)), strict=True)
    trainer.sample_grad_below = None
    exact_loss, exact = step()
    errors = torch.stack(gradients) - exact
    one_draw = errors.flatten(1).norm(dim=1).mean()
    assert losses == pytest.approx([exact_loss] * 64, abs=1e-6)
    assert one_draw > 1e-3 * exact.norm() and errors.mean(0).norm() < one_draw / 5  # 1/8 is expected

    with pytest.raises(ValueError, match=r"sample_grad_below is 1\.5"):
        build(cls, model, tmp_path, sample_grad_below=1.5)


def test_a_subclass_with_a_loss_of_its_own_keeps_the_kl_term(model, tmp_path):
    class Yours(trl.GRPOTrainer):
        def _compute_loss(self, model, inputs):
            reference = inputs["ref_per_token_logps"]  # before it scores
            ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
            present = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
            logprobs = self._get_per_token_logps_and_entropies(model, ids, present, reference.shape[1])[0]
            return (reference - logprobs).square().sum()

    ours = train(type("Trainer", (GRPOTrainer, Yours), {}), model, tmp_path, max_steps=1, **FILTERS)
    assert logged(ours, "loss") == [0] and ours.gradients[0].abs().max() == 0


@pytest.mark.parametrize("method", ["_compute_loss", "_generate_and_score_completions"])
def test_a_subclass_that_goes_round_the_adapter_is_refused(model, tmp_path, method):
    stock = {method: getattr(trl.GRPOTrainer, method)}
    with pytest.raises(ValueError, match=f"Yours replaces {method} without calling super"):
        train(type("Yours", (GRPOTrainer,), stock), model, tmp_path, **FILTERS)


def test_a_batch_with_every_completion_masked_gives_no_gradient(model, tmp_path):
    settings = {"mask_truncated_completions": True, "generation_kwargs": {"suppress_tokens": [0, 2]}}
    ours = train(GRPOTrainer, model, tmp_path, max_steps=1, **settings, **FILTERS)
    assert ours.gradients[0].abs().max() == 0


def test_it_evaluates_and_trains_in_bfloat16(model, tmp_path):
    ours = train(GRPOTrainer, model, tmp_path, bf16=True, max_steps=2, **FILTERS)
    assert logged(ours, "kl")[0] == 0 and ours.gradients[0].norm() > 0
    assert ours.evaluate(ours.train_dataset)["eval_mismatch/sampling_logp_difference"] < 0.05


@pytest.mark.parametrize(
    ("sampler", "steps_per_generation"),
    [(rollout, 2), pytest.param(None, 2, marks=pytest.mark.oldest), (None, 4)],
    ids=["rollout-func", "generate", "generate-with-old-logprobs"],
)
def test_the_checker_reads_a_dumped_batch(model, tmp_path, sampler, steps_per_generation):
    settings = {"gradient_accumulation_steps": 2, "steps_per_generation": steps_per_generation, **FILTERS}
    settings["repetition_penalty"] = 1.2 if sampler else 1.0
    ours = build(GRPOTrainer, model, tmp_path, rollout_func=sampler, **settings)
    rollouts, error = dumped(ours, path := tmp_path / "batch.jsonl")
    assert len(rollouts) == 4 * steps_per_generation and error < 1e-4
    assert check_parity(path, tp=1).verdict == "match"


def test_a_dump_does_not_change_the_training(model, tmp_path):
    settings = {"rollout_func": None, "off_policy_mask_threshold": 0.0, "max_steps": 2, **FILTERS}
    dumping = build(GRPOTrainer, model, tmp_path, peft_config=lora(), **settings)
    dumped(dumping, tmp_path / "batch.jsonl")
    assert_same_training(dumping, train(GRPOTrainer, model, tmp_path, peft_config=lora(), **settings))


def test_it_trains_under_torch_compile(model, tmp_path):
    settings = {"max_steps": 2, "rollout_func": None, **FILTERS}
    compiled = train(GRPOTrainer, model, tmp_path, torch_compile_backend="eager", **settings)
    assert_same_training(compiled, train(GRPOTrainer, model, tmp_path, **settings))


def test_the_docs_example_trains_and_leaves_trl_as_it_was(model, tmp_path):
    given = {"model": model, "reward_funcs": varied_reward, "train_dataset": prompts()}
    settings = SMALL_RUN | {"output_dir": str(tmp_path)}
    names = run_snippets("docs/trainers.md#trl", your_settings=settings, **given)
    assert len(logged(names["trainer"], "mismatch/kept_mass")) == 3
    assert trl.trainer.utils._ChunkedLogProbFunction is trl.kernels.ChunkedLogProbFunction
