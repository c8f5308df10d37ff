"""`compat.megatron` in megatron-core's own GPTModel, and beside its cross-entropy."""

import contextlib
import functools
import math
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from megatron_groups import megatron_groups
from snippets import run_snippets

from nemo_logprobs import Sampling, reference
from nemo_logprobs.compat.megatron import install, vocab_parallel_cross_entropy

TOKENS, PADDED = 50, 64
FILTERS = Sampling(temperature=0.7, top_p=0.9)
IDS, LABELS = torch.randint(TOKENS, (2, 3, 8), generator=torch.Generator().manual_seed(0))
INPUTS = IDS, torch.arange(8).expand(3, 8), torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
UPSTREAM = torch.linspace(-1, 2, 24).view(3, 8)


@contextlib.contextmanager
def megatron_on_cpu(tp_size):
    from megatron.core import tensor_parallel

    with (
        megatron_groups(tp_size) as group,
        mock.patch("torch.cuda.current_device", lambda: "cpu"),
        mock.patch.object(tensor_parallel.get_cuda_rng_tracker(), "fork", contextlib.nullcontext),
    ):
        yield group


def gpt(group, parallel_output=True, post_process=True, **settings):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec
    from megatron.core.transformer import TransformerConfig

    settings |= {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "init_method_std": 0.3}
    settings |= {"hidden_dropout": 0, "attention_dropout": 0, "use_cpu_initialization": True}
    config = TransformerConfig(tensor_model_parallel_size=group.size(), **settings)
    layer = get_gpt_layer_local_spec()
    heads = get_gpt_mtp_block_spec(config, layer, False) if config.mtp_num_layers else None
    torch.manual_seed(0)
    options = {"parallel_output": parallel_output, "post_process": post_process, "mtp_block_spec": heads}
    return GPTModel(config, layer, PADDED, 8, **options).eval()


def outcome(model, loss):
    return loss, *torch.autograd.grad(loss, list(model.parameters()), UPSTREAM, materialize_grads=True)


def by_definition(logits, sampling):
    rows = logits[..., :TOKENS].flatten(0, 1)
    return -reference.token_logprobs(rows, LABELS.flatten(), sampling).logprobs.view_as(LABELS).float()


def require_the_samplers_loss(model, sampling=FILTERS):
    expected = by_definition(model(*INPUTS, runtime_gather_output=True), sampling)
    found = model(*INPUTS, labels=LABELS)
    torch.testing.assert_close(outcome(model, found), outcome(model, expected), rtol=1e-5, atol=1e-4)


def installed(_):
    for tp_size in (1, 2):
        with megatron_on_cpu(tp_size) as group:
            model, untouched = gpt(group), gpt(group)
            install(model, Sampling(), vocab_size=PADDED)
            theirs = outcome(untouched, untouched(*INPUTS, labels=LABELS))
            ours = outcome(model, model(*INPUTS, labels=LABELS))
            torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-4)

            fused, gathered = gpt(group, cross_entropy_loss_fusion=True), gpt(group, parallel_output=False)
            install([torch.nn.Sequential(model), fused, gathered], FILTERS, vocab_size=TOKENS)
            for each in (model, fused, gathered):
                require_the_samplers_loss(each)
            assert untouched(*INPUTS, labels=LABELS).equal(theirs[0])

            # The wheel of 0.16 has no megatron.training.
            for of_tokenizer, flag in [(TOKENS, None), (TOKENS - 5, TOKENS)]:
                state = mock.Mock()
                state.get_tokenizer.return_value = SimpleNamespace(vocab_size=of_tokenizer)
                state.get_args.return_value = SimpleNamespace(vocab_size=flag)
                with mock.patch.dict(sys.modules, {"megatron.training.global_vars": state}):
                    install(model, Sampling())
                require_the_samplers_loss(model, Sampling())

            model.config.vocab_size = TOKENS  # as in Megatron-Bridge
            install(model, Sampling())
            require_the_samplers_loss(model, Sampling())


@pytest.mark.sizes(2)
def test_install(pool, size):
    pool.run(pool.size, installed)


def with_multi_token_prediction(_):
    with megatron_on_cpu(2) as group:
        model = gpt(group, mtp_num_layers=1)

        def gradient_of_the_extra_head():
            loss = model(*INPUTS, labels=LABELS)
            return torch.autograd.grad(loss, list(model.mtp.parameters()), UPSTREAM, materialize_grads=True)

        stock = gradient_of_the_extra_head()
        assert any(each.any() for each in stock)
        install(model, FILTERS, vocab_size=TOKENS)
        torch.testing.assert_close(gradient_of_the_extra_head(), stock, rtol=0, atol=0)

        plain = gpt(group)
        plain.load_state_dict(model.state_dict(), strict=False)
        expected = by_definition(plain(*INPUTS, runtime_gather_output=True), FILTERS)
        torch.testing.assert_close(model(*INPUTS, labels=LABELS), expected)
        with pytest.raises(ValueError, match="can't be told from those of multi-token"):
            model.compute_language_model_loss(LABELS, torch.zeros(8, 3, PADDED // 2))


@pytest.mark.sizes(2)
def test_multi_token_prediction_keeps_megatrons_loss(pool, size):
    pool.run(pool.size, with_multi_token_prediction)


def never_without_effect(_):
    with megatron_on_cpu(1) as group:
        model, first_stage = gpt(group), gpt(group, post_process=False)
        for message, arguments, vocab_size in [
            ("Linear holds no module", (torch.nn.Linear(1, 1), FILTERS), None),
            ("Pass a Sampling", (model, {"top_p": 0.9}), None),
            ("Pass vocab_size", (model, FILTERS), None),
            ("vocab_size is 0", (model, FILTERS), 0),
            ("only 64 columns", (model, FILTERS), 65),
        ]:
            with pytest.raises(ValueError, match=message):
                install(*arguments, vocab_size=vocab_size)
        assert "compute_language_model_loss" not in vars(model)

        install([first_stage, model], FILTERS, vocab_size=TOKENS)
        assert first_stage(*INPUTS, labels=LABELS).shape == (8, 3, 16)
        with pytest.raises(ValueError, match="holds the id"):
            model(*INPUTS, labels=LABELS + PADDED)
        model._postprocess = lambda **_: torch.zeros(3, 8)  # a loss of its own
        with pytest.raises(ValueError, match="settings were not applied"):
            model(*INPUTS, labels=LABELS)


@pytest.mark.sizes(1)
def test_install_takes_effect_or_raises(pool, size):
    pool.run(pool.size, never_without_effect)


def following_the_page(_, run_page):
    with megatron_on_cpu(1) as group:
        model, (ids, positions, mask) = gpt(group), INPUTS
        given = {"input_ids": ids, "position_ids": positions, "attention_mask": mask, "labels": LABELS}
        names = run_page(model=model, vocab_size=TOKENS, **given)
        torch.testing.assert_close(names["logprobs"], -by_definition(model(*INPUTS), FILTERS))


@pytest.mark.sizes(1)
def test_the_page(pool, size):
    pool.run(pool.size, following_the_page, functools.partial(run_snippets, "docs/trainers.md#megatron"))


def whole_logits():
    return (3 * torch.randn(3, 8, PADDED, generator=torch.Generator().manual_seed(0))).requires_grad_()


def beside_megatrons(_):
    from megatron.core import tensor_parallel

    whole = whole_logits()
    with pytest.raises(ValueError, match="initialize_model_parallel"):
        vocab_parallel_cross_entropy(whole, LABELS)

    # Megatron's smoothing is right only on one rank, and it knows of no padding. So that is the standard.
    standard = {}
    with megatron_groups(1):
        for smoothing in (0.0, 0.1):
            for size in (None, TOKENS):
                loss = tensor_parallel.vocab_parallel_cross_entropy(whole[..., :size] + 0, LABELS, smoothing)
                standard[smoothing, size] = loss, torch.autograd.grad(loss, whole, UPSTREAM)[0]
    for tp_size in (1, 2):
        with megatron_groups(tp_size) as group:
            mine = whole.chunk(tp_size, 2)[group.rank()]
            for (smoothing, size), (theirs, their_gradient) in standard.items():
                ours = vocab_parallel_cross_entropy(mine, LABELS, smoothing, vocab_size=size)
                torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-5)
                own = their_gradient.chunk(tp_size, 2)[group.rank()]
                torch.testing.assert_close(
                    torch.autograd.grad(ours, mine, UPSTREAM)[0], own, rtol=0, atol=1e-5
                )


@pytest.mark.sizes(2)
def test_the_cross_entropy_beside_megatrons(pool, size):
    pool.run(pool.size, beside_megatrons)


def with_sampling(group):
    whole = whole_logits()
    mine = whole.repeat(1, 1, 3).chunk(group.size(), 2)[group.rank()]  # Two ranks of three hold only padding.
    options = {"sampling": FILTERS, "vocab_size": TOKENS}
    loss = vocab_parallel_cross_entropy(mine, LABELS, tp_group=group, **options)
    torch.testing.assert_close(loss, by_definition(whole, FILTERS), rtol=1e-6, atol=1e-5)
    for as_in_0_21 in [(group,), (0.0, group)]:  # LanguageModule's slot, and the plain function
        assert vocab_parallel_cross_entropy(mine, LABELS, *as_in_0_21, **options).equal(loss)
    with pytest.raises(ValueError, match="the loss is infinite"):
        vocab_parallel_cross_entropy(mine, LABELS, 0.1, group, **options)
    for others in (0, 0.1):
        with pytest.raises(ValueError, match="label_smoothing is nan"):
            vocab_parallel_cross_entropy(mine, LABELS, others if group.rank() else math.nan, group)
        if group.size() > 1:
            with pytest.raises(ValueError, match="disagree"):
                vocab_parallel_cross_entropy(mine, LABELS, others if group.rank() else 0.2, group)


@pytest.mark.sizes(1, 3)
def test_the_cross_entropy_with_sampling(pool, size):
    pool.run(size, with_sampling)
