"""Conversations: TRL's own loop of tool calls, and prompts with images."""

import datasets
import PIL.Image
import pytest
import torch
import transformers
import trl
from trl_runs import FILTERS, SMALL_RUN, WORDS, build, dumped, logged, varied_reward

from nemo_logprobs.compat.trl import GRPOTrainer

IMAGE_TOKEN = 47
TEMPLATE = "{% for message in messages %}{% for part in message.content %}"
TEMPLATE += "{{ part.text or 'w44' }} {% endfor %}{% endfor %}"


def conversations(**columns):
    turns = [[{"role": "user", "content": [{"type": "text", "text": text}]}] for text in ("w1 w2 w3", "w4")]
    return datasets.Dataset.from_dict({"prompt": turns} | columns)


def look_up():
    """Looks it up."""
    return "w2 w3"


@pytest.mark.oldest
def test_each_turn_of_the_tool_loop_is_scored_as_its_own_request(model, tmp_path, monkeypatch):
    """Only the parsing is replaced, since this model's text calls no tool."""
    call = {"type": "function", "function": {"name": "look_up", "arguments": {}}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    monkeypatch.setattr("trl.trainer.grpo_trainer.parse_response", lambda *_, **__: reply)
    extras = {"min_new_tokens": 2, "max_new_tokens": 3, "suppress_tokens": [5]}
    settings = {"generation_kwargs": extras, "max_completion_length": 12, "max_steps": 1, **FILTERS}
    ours = build(GRPOTrainer, model, tmp_path, rollout_func=None, **settings | {"top_p": 1.0})
    ours.train_dataset, ours.tools, ours._standalone_tools = conversations(), [look_up], [look_up]
    ours.processing_class.chat_template, ours.processing_class.response_template = TEMPLATE, {}
    ours._get_tool_suffix_ids = lambda _: [5, 6]

    rollouts, error = dumped(ours, tmp_path / "batch.jsonl")
    assert all(list(one.loss_mask).count(False) >= 4 for one in rollouts)  # so three turns
    assert error < 1e-4 and logged(ours, "kl") == [0] and 0 < ours.gradients[0].norm() < torch.inf


def test_a_vision_model_never_draws_its_image_token(model, tmp_path):
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **small)
    text = transformers.LlamaConfig(vocab_size=len(WORDS), initializer_range=0.3, **small)
    torch.manual_seed(0)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE_TOKEN)
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8),
        transformers.AutoTokenizer.from_pretrained(model, extra_special_tokens=[WORDS[IMAGE_TOKEN]]),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        image_token=WORDS[IMAGE_TOKEN],
        chat_template=TEMPLATE,
    )
    prompts = [[{"role": "user", "content": text}] for text in ("w1 w2 w3", "w4")]
    images = [PIL.Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
    ours = GRPOTrainer(
        transformers.LlavaForConditionalGeneration(config),
        varied_reward,
        trl.GRPOConfig(str(tmp_path), **SMALL_RUN | {"max_steps": 1}),
        datasets.Dataset.from_dict({"prompt": prompts, "image": images}),
        processing_class=processor,
    )
    rollouts, error = dumped(ours, tmp_path / "batch.jsonl")
    assert all(IMAGE_TOKEN in one.prompt_token_ids for one in rollouts) and error < 1e-4
    assert logged(ours, "mismatch/kept_mass")[0] < 0.999  # The ban is all that is left out.
