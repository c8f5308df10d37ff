"""`model_logprobs` gives the values and gradients of the model's own logits, for each sample alone."""

import warnings
from unittest import mock

import peft
import pytest
import torch
import transformers
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from snippets import run_snippets
from tiny_models import SMALL, dense_logprobs, distribution, tiny_model, with_lora

from nemo_logprobs import KeptSets, Sampling, kept_sets, linear_token_logprobs
from nemo_logprobs.compat.transformers import check, model_logprobs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

FILTERS = Sampling(temperature=0.7, top_p=0.9)
IDS = torch.randint(3, 90, (2, 9), generator=torch.Generator().manual_seed(0))
MASK = torch.arange(9) >= torch.tensor([[2], [5]])
PADS = torch.tensor([[0], [2]])
EXPERTS = {"num_experts_per_tok": 2, "head_dim": 8}
LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
LINEAR |= {f"linear_{part}_head_dim": 4 for part in ("key", "value")}
LINEAR |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
MODELS = {
    "qwen3": {"head_dim": 8, "tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, **EXPERTS},
    "llama": {},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 3.0},
    "gemma3_text": {"head_dim": 8},
    "cohere": {"logit_scale": 0.0625},
    "granite": {"logits_scaling": 6.0},
    "phi": {},  # Its head has a bias.
    "gpt_oss": {"num_local_experts": 4, **EXPERTS},
    "hyperclovax": {"logits_scaling": 0.25},  # It multiplies by what Granite divides by.
    "gpt2": {},  # Its positions are absolute.
    "roberta": {"is_decoder": True},  # Its positions start at 2.
    "qwen3_5_text": {"head_dim": 8, "num_hidden_layers": 2, **LINEAR},
    "mamba": {"state_size": 4, "use_bias": True},  # It is recurrent, and takes no positions.
}


def require_dense(model, ids=IDS, sampling=FILTERS, mask=MASK, tolerance=1e-5, options=None, **inputs):
    """In values, and in the gradient of every parameter that trains."""
    parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
    weights = torch.linspace(-1, 2, ids.numel()).view(ids.shape)

    def outcome(logprobs):
        grads = torch.autograd.grad(logprobs, list(parameters.values()), weights, allow_unused=True)
        return {"logprobs": logprobs.detach(), **dict(zip(parameters, grads, strict=True))}

    torch.manual_seed(1)
    expected = outcome(dense_logprobs(model, ids, sampling, mask, **inputs))
    torch.manual_seed(1)
    out = model_logprobs(model, ids, sampling, token_mask=mask, model_inputs=inputs, **options or {})
    for name, found in outcome(out.logprobs).items():
        assert (found is None) == (expected[name] is None), name
        if found is not None:
            most = tolerance * max(expected[name].abs().max().item(), 1)
            torch.testing.assert_close(found, expected[name], rtol=0, atol=most, msg=f"{name}: {{}}".format)


def trainable(kind="llama", **options):
    return tiny_model(kind, **MODELS.get(kind, {}) | options).requires_grad_()


def require_each_alone(model, samples, ids, places, sampling=FILTERS, alone=None, **arguments):
    """`places` has the flat index in `ids` of each token of each sample. `alone` has their other inputs."""
    parameters = [each for each in model.parameters() if each.requires_grad]
    expected = [
        dense_logprobs(model, sample[None], sampling, **inputs)[0]
        for sample, inputs in zip(samples, alone or [{}] * len(samples), strict=True)
    ]
    found = model_logprobs(model, ids, sampling, **arguments).logprobs
    assert found.shape == ids.shape
    outcomes = []
    for logprobs in (found.flatten()[places], torch.cat(expected)):
        weights = torch.linspace(-1, 2, len(logprobs))
        outcomes.append(
            (logprobs, *torch.autograd.grad(logprobs, parameters, weights, materialize_grads=True))
        )
    for ours, theirs in zip(*outcomes, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5 * max(theirs.abs().max().item(), 1))


def laid_out(rows, marked_by, always_masked=False):
    """A row is its samples and the padding at its end. A sample is the padding before each of its tokens."""
    width = max(sum(gap + 1 for gaps in row for gap in gaps) + after for row, after in rows)
    ids = torch.randint(3, 90, (len(rows), width), generator=torch.Generator().manual_seed(width))
    positions, numbers = torch.zeros_like(ids), torch.zeros_like(ids)
    samples, places, bounds = [], [], []
    for index, (row, _) in enumerate(rows):
        at = index * width
        for gaps in row:
            own = at + (torch.tensor(gaps) + 1).cumsum(0) - 1
            positions.view(-1)[own], numbers.view(-1)[own] = torch.arange(len(own)), len(samples)
            samples.append(ids.flatten()[own])
            places += own.tolist()
            bounds.append(at)
            at = places[-1] + 1
    real = torch.zeros_like(ids).flatten().index_fill(0, torch.tensor(places), 1).view_as(ids)
    inputs = {"attention_mask": real} if always_masked or not real.all() else {}
    arguments, bounds = {"model_inputs": inputs}, torch.tensor([*bounds, ids.numel()], dtype=torch.int32)
    if marked_by == "cu_seqlens":
        arguments["cu_seqlens"] = bounds
    elif marked_by is not None:
        inputs[marked_by] = {"position_ids": positions, "seq_idx": numbers, "cu_seq_lens_q": bounds}[
            marked_by
        ]
    return samples, ids, places, arguments


@st.composite
def layouts(draw):
    marked_by = draw(st.sampled_from([None, "cu_seqlens", "position_ids", "seq_idx", "cu_seq_lens_q"]))
    gap = draw(st.sampled_from([st.just(0), st.sampled_from([0, 0, 0, 1, 3])]))
    sample = st.lists(gap, min_size=1, max_size=5)
    row = st.tuples(st.lists(sample, min_size=1, max_size=3 if marked_by else 1), gap)
    rows = draw(st.lists(row, min_size=1, max_size=1 if marked_by == "cu_seqlens" else 3))
    return rows, marked_by, draw(st.booleans())


ORDINARY = {
    "right padding": ([([[0] * 6], 0), ([[0] * 3], 0)], None),
    "left padding": ([([[0] * 6], 0), ([[3, 0, 0]], 0)], None),
    "packing": ([([[0] * 3, [0] * 5, [0] * 4], 0)], "cu_seqlens"),
}


@pytest.mark.filterwarnings("ignore:.*packed samples apart")
@pytest.mark.parametrize("kind", MODELS)
def test_each_sample_is_scored_as_if_alone(kind):
    model = trainable(kind)

    def require(layout, sampling=FILTERS):
        samples, ids, places, arguments = laid_out(*layout)
        require_each_alone(model, samples, ids, places, sampling, **arguments)

    require_dense(model, sampling=Sampling(), mask=None)
    for layout in ORDINARY.values():
        require(layout)
    examples = 12 if kind in ("qwen3", "gpt2", "mamba") else 3
    drawn = settings(max_examples=examples, deadline=None, derandomize=True, database=None)
    seed(kind)(drawn(given(layouts())(lambda layout: require(layout, Sampling()))))()


@pytest.mark.filterwarnings("ignore:.*packed samples apart")
def test_a_pack_that_a_list_or_a_numbered_mask_describes():
    samples, ids, places, _ = laid_out([([[0] * 3, [0] * 2], 1)], None)
    for inputs in ({"cu_seq_lens_q": [0, 3, 5]}, {"attention_mask": torch.tensor([[1, 1, 1, 2, 2, 0]])}):
        require_each_alone(trainable(), samples, ids, places, model_inputs=inputs)


@pytest.mark.parametrize(("kind", "shape"), [("qwen3", (1, 12)), ("qwen3_5_text", (3, 5))])
def test_samples_stay_packed_if_the_model_keeps_them_apart(kind, shape):
    model, shapes = trainable(kind), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(ids[0].shape))
    _, ids, _, arguments = laid_out(*ORDINARY["packing"])
    with warnings.catch_warnings(record=True) as caught, torch.autocast("cpu", torch.bfloat16):
        warnings.simplefilter("always")
        for _ in range(2):
            out = model_logprobs(model, ids, **arguments)
    out.logprobs.sum().backward()
    assert all(each.grad is not None for each in model.parameters())
    assert shapes[-2:] == [shape] * 2 and len(shapes) <= 4
    assert sum("packed samples apart" in str(each.message) for each in caught) == (len(shapes) == 2)


@pytest.mark.parametrize(
    "layout", [ORDINARY["left padding"], ([([[2, 0, 0], [0] * 4], 0)] * 2, "position_ids")]
)
def test_penalties_count_neither_padding_nor_other_samples(layout):
    model, (samples, ids, places, arguments) = tiny_model("gpt2"), laid_out(*layout)
    penalties = {"repetition_penalty": 1.7, "presence_penalty": 0.5}
    mask = torch.zeros_like(ids)
    mask.view(-1)[places] = torch.cat([torch.arange(len(sample)) >= 1 for sample in samples]).long()
    sampling = Sampling(temperature=torch.tensor([0.7, 0.7]))
    found = model_logprobs(model, ids, sampling, token_mask=mask, **penalties, **arguments).logprobs
    expected = [
        distribution(
            model(one[:, :t]).logits[:, -1], one[:, :t], 1, penalties | {"temperature": 0.7}, one[:, t]
        )
        for one in (sample[None] for sample in samples)
        for t in range(1, one.shape[1])
    ]
    torch.testing.assert_close(found[mask == 1], torch.cat(expected).float())


def test_a_repetition_penalty_needs_no_mask_and_a_mask_may_cover_only_the_completions():
    model = tiny_model()
    params = {"repetition_penalty": 1.7}
    expected = distribution(model(IDS[:, :8]).logits[:, -1], IDS[:, :8], 8, params, IDS[:, 8])
    torch.testing.assert_close(model_logprobs(model, IDS, **params).logprobs[:, 8], expected.float())
    narrow = model_logprobs(model, IDS, token_mask=MASK[:, 2:]).logprobs
    torch.testing.assert_close(narrow, dense_logprobs(model, IDS, mask=MASK))


def test_kept_sets_follow_a_mask_that_is_on_at_a_padded_samples_first_token():
    model, real = tiny_model(), torch.arange(9) >= PADS
    kept = KeptSets.from_lists([[token, *range(token % 3)] for token in IDS[real].tolist()])
    out = model_logprobs(model, IDS, token_mask=real, kept=kept, model_inputs={"attention_mask": real})
    assert torch.equal(out.num_kept, (IDS % 3 + 1) * (torch.arange(9) > PADS))


def test_the_routers_loss_is_the_models_own():
    model = trainable("qwen3_moe")
    inputs = {"attention_mask": (torch.arange(9) >= PADS).long(), "output_router_logits": True}
    router = model.model.layers[0].mlp.gate.weight
    ours = model_logprobs(model, IDS, model_inputs=inputs | {"return_dict": False}).aux_loss
    theirs = model(IDS, **inputs).aux_loss
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, router)] for loss in (ours, theirs)))
    assert model_logprobs(model, IDS).aux_loss is None


@pytest.mark.filterwarnings("ignore:.*packed samples apart")
@pytest.mark.parametrize("layout", ORDINARY)
def test_a_vision_language_model_with_an_image(layout):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = SMALL | {"vocab_size": 101, "num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text | {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.5},
        vision_config=vision | {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [0]},
        image_token_id=100,
    )
    torch.manual_seed(0)
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    lengths = {"right padding": [[[0] * 9], [[0] * 7]], "left padding": [[[0] * 9], [[2] + [0] * 6]]}
    rows = [(row, 0) for row in lengths.get(layout, [[[0] * 9, [0] * 7]])]
    samples, ids, places, arguments = laid_out(rows, ORDINARY[layout][1])
    samples[1][1:5] = ids.view(-1)[places[10:14]] = 100
    image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    arguments["model_inputs"] |= image | {"mm_token_type_ids": (ids == 100).int()}
    alone = [{}, image | {"mm_token_type_ids": (samples[1][None] == 100).int()}]
    require_each_alone(model, samples, ids, places, alone=alone, **arguments)


@pytest.mark.parametrize("kind", ["cohere", "granite", "lora"])
def test_where_the_heads_weight_alone_is_wrong(kind):
    model = with_lora(tiny_model()) if kind == "lora" else tiny_model(kind, **MODELS[kind])
    expected, hidden = dense_logprobs(model, IDS), model(IDS, output_hidden_states=True).hidden_states[-1]
    bare = linear_token_logprobs(hidden[:, :-1], model.lm_head.weight, IDS[:, 1:]).logprobs
    assert (bare - expected[:, 1:]).abs().max() > 0.3
    torch.testing.assert_close(model_logprobs(model, IDS).logprobs, expected)


def test_lora_on_the_head_in_each_of_its_states():
    model = with_lora(tiny_model("phi"), lora_dropout=0.25).train()
    require_dense(model)
    assert all(each.training for each in model.modules())
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])
    require_dense(model)
    model.eval().set_adapter("default")
    with model.disable_adapter(), torch.no_grad():
        torch.testing.assert_close(model_logprobs(model, IDS).logprobs, dense_logprobs(model, IDS))
    expected = dense_logprobs(model, IDS)
    model.merge_adapter()
    torch.testing.assert_close(model_logprobs(model, IDS).logprobs, expected)


def test_a_head_that_peft_trains_a_copy_of():
    model = with_lora(tiny_model(), ["q_proj"], modules_to_save=["lm_head"])
    model.lm_head.modules_to_save["default"].weight.data *= 2
    require_dense(model)
    with model.disable_adapter(), torch.no_grad():
        torch.testing.assert_close(model_logprobs(model, IDS).logprobs, dense_logprobs(model, IDS))


@pytest.mark.parametrize("how", ["head.float()", "a forward that casts", "logits_dtype"])
def test_a_float32_head_on_bfloat16_hidden_states(how):
    model = tiny_model().bfloat16()
    head, hidden = model.lm_head, model.model(IDS).last_hidden_state
    logits = torch.nn.functional.linear(hidden.float(), head.weight.float())
    expected = logits[:, :-1].log_softmax(-1).gather(2, IDS[:, 1:, None])[..., 0]
    assert (model_logprobs(model, IDS).logprobs[:, 1:] - expected).abs().max() > 1e-3
    if how == "head.float()":
        head.float()
    elif how == "a forward that casts":
        head.forward = lambda x: torch.nn.functional.linear(x.float(), head.weight.float())
    out = model_logprobs(model, IDS, logits_dtype=torch.float32 if how == "logits_dtype" else None)
    torch.testing.assert_close(out.logprobs[:, 1:], expected)
    assert ("forward" in vars(head)) == (how == "a forward that casts")


@pytest.mark.parametrize("kind", ["gemma2", "granite", "cohere", "phi"])
def test_16_bit_logits_round_as_the_models_do(kind):
    model = tiny_model(kind, **MODELS[kind])
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model_logprobs(model, IDS).logprobs, dense_logprobs(model, IDS))
    model.bfloat16()
    torch.testing.assert_close(model_logprobs(model, IDS).logprobs, dense_logprobs(model, IDS))
    adapted = with_lora(model)  # whose term the model rounds apart
    torch.testing.assert_close(
        model_logprobs(adapted, IDS).logprobs, dense_logprobs(adapted, IDS), rtol=0, atol=0.1
    )


def followed_by(step, **options):
    model = trainable(**options)
    model.register_forward_hook(lambda _, __, out: type(out)(logits=step(out.logits)))
    return model


def test_what_the_config_does_not_say_can_be_passed():
    model = followed_by(lambda logits: (logits[..., :96] / 5).tanh() * 2.5)
    require_dense(model, options={"softcap": 5, "logit_scale": 0.5, "vocab_size": 96})
    model = followed_by(lambda logits: (logits[..., :96] / 2 / 5).tanh() * 5, final_logit_softcapping=5.0)
    model.config.output_multiplier, model.config.unpadded_vocab_size = 0.5, 96
    require_dense(model)


def test_kept_sets_embeddings_checkpointing_and_settings_for_each_sequence():
    model = trainable().train()
    model.activation_checkpointing_enable()
    kept = kept_sets(model(IDS).logits.roll(1, 1)[MASK], FILTERS, targets=IDS[MASK])
    require_dense(model, options={"kept": kept})
    sampling = Sampling(temperature=torch.tensor([[0.5], [2.0]]), top_k=torch.tensor([[3], [9]]))
    embedded = {"inputs_embeds": model.get_input_embeddings()(IDS), "return_dict": False}
    out = model_logprobs(model, IDS, sampling, model_inputs=embedded)
    for i, own in enumerate([Sampling(temperature=0.5, top_k=3), Sampling(temperature=2.0, top_k=9)]):
        torch.testing.assert_close(out.logprobs[i], dense_logprobs(model, IDS, own)[i])


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.5}], ids=["plain", "penalty"])
def test_a_sampled_gradient_has_exact_values_and_the_exact_mean(options):
    model, padding = trainable(), {"attention_mask": torch.arange(9) >= PADS}

    def outcome(**more):
        out = model_logprobs(model, IDS, token_mask=MASK, model_inputs=padding, **options, **more)
        return out.logprobs.detach(), torch.autograd.grad(out.logprobs.sum(), model.lm_head.weight)[0]

    values, exact = outcome()
    torch.manual_seed(0)
    all_values, draws = zip(*(outcome(sample_grad_below=2**-4) for _ in range(36)), strict=True)
    torch.testing.assert_close(all_values[0], values)
    errors = torch.stack(draws) - exact
    assert errors[0].norm() > 0.01 * exact.norm()
    assert errors.mean(0).norm() < errors[0].norm() / 4  # a sixth is expected


def test_it_checks_once_and_again_if_the_head_changes():
    model = trainable()
    with mock.patch.object(check, "expected", wraps=check.expected) as checked:
        for _ in range(3):
            model_logprobs(model, IDS)
    assert checked.call_count == 1
    model.lm_head.register_forward_hook(lambda *call: call[-1] * 2)
    with pytest.warns(UserWarning, match="its own logits are not those of a linear layer"):
        require_dense(model)


def test_a_scale_that_the_config_states_but_that_does_not_follow_the_head():
    model, calls = trainable(logits_scaling=4.0), []
    model.register_forward_hook(lambda *_: calls.append(None))
    for total in (2, 3):
        model_logprobs(model, IDS)
        assert len(calls) == total
    require_dense(model)


def with_head(make):
    model = trainable()
    model.lm_head = make(model.lm_head)
    return model


def with_a_gain(head):
    head.gain = torch.nn.Parameter(torch.ones(()))
    return head


def bypassed():
    model = trainable()
    unused = torch.nn.Linear(16, 101)
    model.get_output_embeddings = lambda: unused
    return model


def quantized(head):
    head.weight = torch.nn.Parameter((head.weight * 32).to(torch.int8), requires_grad=False)
    head.forward = lambda hidden: hidden @ head.weight.T.float() / 32
    return head


UNFUSED = {
    "its own logits are not those of a linear layer": lambda: followed_by(lambda x: x * 1.05),
    "a linear layer, times 0.25": lambda: followed_by(lambda x: x / 2, logits_scaling=4.0),
    "pass logit_scale or softcap": lambda: followed_by(lambda x: (x / 30).tanh() * 30, std=0.02),
    "id 7 has -inf": lambda: followed_by(lambda x: x.index_fill(2, torch.tensor(7), -torch.inf)),
    "pass vocab_size": lambda: followed_by(lambda x: x[..., :96]),
    "needs the whole batch's logits": lambda: followed_by(lambda x: x * torch.arange(1, 10)[:, None] ** 0),
    "container.Sequential": lambda: with_head(torch.nn.Sequential),
    "has the parameter gain": lambda: with_head(with_a_gain),
    "quantized": lambda: with_head(quantized),
    "doesn't call its head": bypassed,
    "DoRA": lambda: with_lora(tiny_model(), use_dora=True),
}


@pytest.mark.parametrize("reason", UNFUSED)
def test_a_head_that_cannot_be_fused_runs_as_it_is_with_one_notice(reason):
    model, calls = UNFUSED[reason](), []
    with pytest.warns(UserWarning, match=f"can't reproduce LlamaForCausalLM: .*{reason}.* more memory"):
        model_logprobs(model, IDS, max_scratch_bytes=2**20)
    model.register_forward_pre_hook(lambda *_: calls.append(None))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        require_dense(model, mask=MASK & (IDS != 7), attention_mask=(torch.arange(9) >= PADS).long())
    assert len(calls) == 2  # the dense model's, and one of ours
    assert ("forward" in vars(model.lm_head)) == (reason == "quantized")
    for name in ("logit_scale", "sample_grad_below"):
        with pytest.raises(ValueError, match=f"can't reproduce LlamaForCausalLM: .* Leave out {name}"):
            model_logprobs(model, IDS, **{name: 0.3})


def test_bad_input():
    model = trainable()
    tuned = peft.get_peft_model(
        tiny_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    for message, change in {
        "LlamaModel has no LM head": {"model": model.model},
        "str has no LM head": {"model": "gpt2"},
        "adds or drops positions": {"model": tuned},
        r"a \[batch, sequence\] tensor": {"input_ids": IDS[0]},
        "Pass a Sampling": {"sampling": None},
        "shaped like input_ids": {"token_mask": MASK[1:]},
        "it marks padding": {"token_mask": MASK[:, 5:], "model_inputs": {"attention_mask": ~MASK}},
        "has repetition_penalty.*model_logprobs itself": {"model_inputs": {"repetition_penalty": 2}},
        r"has top_p.*Sampling\(top_p": {"model_inputs": {"top_p": 0.5}},
        "presence_penalty depends on where": {"presence_penalty": 1},
        "repetition_penalty.* is -1": {"repetition_penalty": -1},
        "position_ids is": {"model_inputs": {"position_ids": IDS[:, 1:]}},
        r"cu_seqlens is \[0, 4, 12\]": {"input_ids": IDS[:1], "cu_seqlens": torch.tensor([0, 4, 12])},
        r"cu_seq_lens_q is \[0, 4, 12\]": {"model_inputs": {"cu_seq_lens_q": torch.tensor([0, 4, 12])}},
        r"\(cpmant\) lets each token see": {"model": tiny_model("cpmant", dim_head=8, dim_ff=8)},
        "model_inputs has labels": {"model_inputs": {"labels": IDS}},
        "other input_ids": {"model_inputs": {"input_ids": IDS + 1}},
        "must be a mapping": {"model_inputs": MASK},
        "bias comes from the model": {"bias": None},
        "attention_mask is not an option.*model_inputs": {"attention_mask": MASK},
        "sample_grad_below is 1": {"sample_grad_below": 1},
        "logit_scale is 0": {"logit_scale": 0},
    }.items():
        with pytest.raises(ValueError, match=message):
            model_logprobs(**{"model": model, "input_ids": IDS} | change)


def test_the_page():
    model, ones = trainable(), torch.ones_like(IDS)
    given = {"model": model, "input_ids": IDS, "attention_mask": ones, "completion_mask": MASK}
    names = run_snippets("docs/models.md#model_logprobs", **given)
    torch.testing.assert_close(names["out"].logprobs, dense_logprobs(model, IDS, FILTERS, MASK))
    assert model.lm_head.weight.grad.any()
