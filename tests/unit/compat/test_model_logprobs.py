"""`model_logprobs` gives the values and gradients of the model's own logits, or refuses the model."""

import inspect
from unittest import mock

import peft
import pytest
import torch
import transformers
from snippets import run_snippets
from tiny_models import SMALL, dense_logprobs, tiny_model, with_lora

from nemo_logprobs import Sampling, kept_sets, linear_token_logprobs
from nemo_logprobs.compat.transformers import check, model_logprobs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

FILTERS = Sampling(temperature=0.7, top_p=0.9)
IDS = torch.randint(3, 90, (2, 9), generator=torch.Generator().manual_seed(0))
MASK = torch.arange(9) >= torch.tensor([[2], [5]])
EXPERTS = {"num_experts_per_tok": 2, "head_dim": 8}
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


@pytest.mark.parametrize("kind", MODELS)
def test_equals_the_dense_model(kind):
    model, attention_mask = trainable(kind), (torch.arange(9) >= torch.tensor([[0], [2]])).long()
    require_dense(model, attention_mask=attention_mask)
    require_dense(model, sampling=Sampling(), mask=None)


def test_a_vision_language_model_with_an_image():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = SMALL | {"vocab_size": 101, "num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text | {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.5},
        vision_config=vision | {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [0]},
        image_token_id=100,
    )
    torch.manual_seed(0)
    model, ids = transformers.Qwen2_5_VLForConditionalGeneration(config), IDS.clone()
    ids[1, 1:5] = 100
    image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    require_dense(model, ids, mm_token_type_ids=(ids == 100).int(), **image)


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


def test_it_checks_once_and_again_if_the_head_changes():
    model = trainable()
    with mock.patch.object(check, "expected", wraps=check.expected) as checked:
        for _ in range(3):
            model_logprobs(model, IDS)
    assert checked.call_count == 1
    model.lm_head.register_forward_hook(lambda *call: call[-1] * 2)
    for _ in range(2):
        with pytest.raises(ValueError, match="its own logits are not those of a linear layer"):
            model_logprobs(model, IDS)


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
    model.get_output_embeddings = lambda: torch.nn.Linear(16, 101)
    return model


def quantized(head):
    head.weight = torch.nn.Parameter(head.weight.to(torch.int8), requires_grad=False)
    return head


REFUSED = {
    "its own logits are not those of a linear layer": lambda: followed_by(lambda x: x * 1.05),
    "a linear layer, times 0.25": lambda: followed_by(lambda x: x / 2, logits_scaling=4.0),
    "pass logit_scale or softcap": lambda: followed_by(lambda x: (x / 30).tanh() * 30, std=0.02),
    "id 7 has -inf": lambda: followed_by(lambda x: x.index_fill(2, torch.tensor(7), -torch.inf)),
    "pass vocab_size": lambda: followed_by(lambda x: x[..., :96]),
    "needs the whole batch's logits": lambda: followed_by(lambda x: x * MASK[..., None]),
    "container.Sequential": lambda: with_head(torch.nn.Sequential),
    "has the parameter gain": lambda: with_head(with_a_gain),
    "quantized": lambda: with_head(quantized),
    "calls its head 0 times": bypassed,
    "DoRA": lambda: with_lora(tiny_model(), use_dora=True),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_head_that_cannot_be_reproduced_is_refused_by_name(reason):
    model = REFUSED[reason]()
    with pytest.raises(ValueError, match=f"can't reproduce LlamaForCausalLM: .*{reason}"):
        model_logprobs(model, IDS)
    assert "forward" not in vars(model.lm_head)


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
        "shaped like input_ids": {"token_mask": MASK[:, 1:]},
        "model_inputs has labels": {"model_inputs": {"labels": IDS}},
        "other input_ids": {"model_inputs": {"input_ids": IDS + 1}},
        "must be a mapping": {"model_inputs": MASK},
        "bias comes from the model": {"bias": None},
        "attention_mask is not an option.*model_inputs": {"attention_mask": MASK},
        "logit_scale is 0": {"logit_scale": 0},
    }.items():
        with pytest.raises(ValueError, match=message):
            model_logprobs(**{"model": model, "input_ids": IDS} | change)


def test_signature():
    parameters = inspect.signature(model_logprobs).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare).replace(repr(Sampling()), "Sampling()") == (
        "(model, input_ids, sampling=Sampling(), *, token_mask=None, model_inputs=None, **options)"
    )


def test_the_page():
    model, ones = trainable(), torch.ones_like(IDS)
    names = run_snippets(
        "docs/models.md", model=model, input_ids=IDS, attention_mask=ones, completion_mask=MASK
    )
    torch.testing.assert_close(names["out"].logprobs, dense_logprobs(model, IDS, FILTERS, MASK))
    assert model.lm_head.weight.grad.any()
