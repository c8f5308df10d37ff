"""Short runs of a real GRPOTrainer on a tiny model, and a sampler in vLLM's place."""

import sys
import types

import datasets
import pyarrow
import tokenizers
import torch
import transformers
import trl
from tiny_models import tiny_model

sys.modules["vllm"] = None  # or TRL would take the folder tests/vllm for it

WORDS = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(45))]
PROMPTS = ["w1 w2 w3", "w4", "w5 w6", "w7 w8 w9 w10"] * 2
FILTERS = {"temperature": 0.7, "top_p": 0.9}


def checkpoint(folder, kind="llama", generation=None, **options):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    model = tiny_model(kind, vocab_size=len(WORDS), pad_token_id=0, **options)
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder)
    return str(folder)


def varied_reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def equal_reward(completion_ids, **_):
    return [1.0] * len(completion_ids)


def generate(trainer, prompt_ids, **settings):
    """With transformers' own `generate`: each completion's ids, logprobs and kept sets."""
    model, completions, logprobs, sets = trainer.accelerator.unwrap_model(trainer.model), [], [], []
    was_training = model.training
    model.eval()
    for ids in prompt_ids:
        out = model.generate(
            input_ids=torch.tensor([ids]),
            attention_mask=torch.ones(1, len(ids), dtype=torch.long),
            **{"do_sample": True, "max_new_tokens": 6, "top_k": 0} | settings,
            output_scores=True,
            return_dict_in_generate=True,
        )
        rows, tokens = torch.cat(out.scores).log_softmax(-1), out.sequences[0, len(ids) :]
        completions.append(tokens.tolist())
        logprobs.append(rows.gather(1, tokens[:, None])[:, 0].tolist())
        sets.append([row.isfinite().nonzero()[:, 0].tolist() for row in rows])
    model.train(was_training)
    return completions, logprobs, sets


def rollout(prompts, trainer):
    """A `rollout_func` that samples as TRL would, and keeps the logprobs."""
    prompt_ids = trainer.processing_class(prompts)["input_ids"]
    settings = {name: value for name, value in trainer.generation_kwargs.items() if value is not None}
    completions, logprobs, _ = generate(trainer, prompt_ids, **settings)
    return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": logprobs}


def use_mock_vllm(monkeypatch, replays, logprobs_mode="processed_logprobs", narrower=None):
    """TRL's vLLM code runs as it is, down to its `VLLMGeneration`, which samples with transformers here."""

    class Generation(types.SimpleNamespace):
        def __init__(self, **settings):
            info = {"model_config": {"logprobs_mode": logprobs_mode, "return_sampling_mask": replays}}
            super().__init__(**settings, vllm_client=types.SimpleNamespace(get_server_info=lambda: info))

        def sync_weights(self):
            pass

        def generate(self, prompts, **_):
            settings = {"temperature": self.temperature, "top_p": self.top_p}
            settings["repetition_penalty"] = self.generation_kwargs.get("repetition_penalty", 1.0)
            completions, logprobs, sets = generate(self, prompts, **settings | (narrower or {}))
            logprobs = [[[value] for value in row] for row in logprobs]
            return prompts, completions, logprobs, None, sets if self.return_sampling_mask else None

    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", Generation)
    monkeypatch.setattr("trl.trainer.grpo_trainer.is_vllm_available", lambda **_: replays)


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))


SMALL_RUN = {"max_steps": 3, "learning_rate": 0.02, "optim": "sgd", "max_grad_norm": 0}
SMALL_RUN |= {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 6}
SMALL_RUN |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "pad_to_multiple_of": None}
SMALL_RUN |= {"logging_steps": 1, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}


def prompts():
    return datasets.Dataset(pyarrow.table({"prompt": PROMPTS}), fingerprint="prompts")


def build(cls, model, folder, reward=varied_reward, rollout_func=rollout, peft_config=None, **settings):
    trainer = cls(
        model,
        reward,
        trl.GRPOConfig(str(folder), **SMALL_RUN | {"beta": 0.04} | settings),
        prompts(),
        rollout_func=None if settings.get("use_vllm") else rollout_func,
        peft_config=peft_config,
    )
    trainer.add_callback(gradients := Gradients())
    trainer.gradients = gradients.steps
    return trainer


def train(*args, **settings):
    trainer = build(*args, **settings)
    trainer.train()
    return trainer


def logged(trainer, name):
    values = [entry[name] for entry in trainer.state.log_history if name in entry]
    assert values, f"{name} was never logged"
    return values
