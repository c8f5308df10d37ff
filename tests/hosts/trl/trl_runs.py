"""Short runs of TRL's real trainers on a tiny model, and a sampler in vLLM's place."""

import sys
import types

import datasets
import pyarrow
import tokenizers
import torch
import transformers
import trl
from packaging.version import Version
from tiny_models import tiny_model

from nemo_logprobs.rollouts import read_rollouts

sys.modules.setdefault("vllm", None)  # or TRL would take the folder tests/vllm for it

WORDS = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(45))]
PROMPTS = ["w1 w2 w3", "w4", "w5 w6", "w7 w8 w9 w10"] * 2
FILTERS = {"temperature": 0.7, "top_p": 0.9}
VLLM = {"use_vllm": True, "vllm_mode": "server", "vllm_importance_sampling_mode": "token_truncate"}
VLLM["top_k"] = 512  # TRL asks for one beside top_p. It is more than this vocabulary.


def checkpoint(folder, kind="llama", generation=None, **options):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    model = tiny_model(kind, vocab_size=len(WORDS), pad_token_id=0, **options)
    if generation is not None:  # A new one, since the model's would drop a name that transformers lacks.
        model.generation_config = transformers.GenerationConfig(bos_token_id=1, eos_token_id=2, **generation)
    model.save_pretrained(folder)
    return str(folder)


def varied_reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def equal_reward(completion_ids, **_):
    return [1.0] * len(completion_ids)


def presence_penalty(penalty, prompt_length):
    """vLLM's, as a logits processor."""
    return lambda ids, scores: scores - torch.zeros_like(scores).scatter(1, ids[:, prompt_length:], penalty)


def generate(trainer, prompt_ids, presence=0.0, raw=False, **settings):
    """With transformers' own `generate`: each completion's ids, logprobs and kept sets."""
    model, completions, logprobs, sets = trainer.accelerator.unwrap_model(trainer.model), [], [], []
    was_training = model.training
    model.eval()
    for ids in prompt_ids:
        out = model.generate(
            input_ids=torch.tensor([ids]),
            attention_mask=torch.ones(1, len(ids), dtype=torch.long),
            **{"do_sample": True, "max_new_tokens": 6, "top_k": 0} | settings,
            logits_processor=[presence_penalty(presence, len(ids))],
            output_scores=True,
            output_logits=raw,
            return_dict_in_generate=True,
        )
        rows, tokens = torch.cat(out.scores).log_softmax(-1), out.sequences[0, len(ids) :]
        completions.append(tokens.tolist())
        reported = torch.cat(out.logits).log_softmax(-1) if raw else rows
        logprobs.append(reported.gather(1, tokens[:, None])[:, 0].tolist())
        sets.append([row.isfinite().nonzero()[:, 0].tolist() for row in rows])
    model.train(was_training)
    return completions, logprobs, sets


def rollout(prompts, trainer):
    """A `rollout_func` that samples as TRL would, and keeps the logprobs."""
    prompt_ids = trainer.processing_class(prompts)["input_ids"]
    settings = {name: value for name, value in trainer.generation_kwargs.items() if value is not None}
    completions, logprobs, _ = generate(trainer, prompt_ids, **settings)
    return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": logprobs}


def use_mock_vllm(monkeypatch, replays=False, narrower=None, fills=0.0, adds=None, error=0.0, **server):
    """TRL's vLLM code runs as it is, down to its `VLLMGeneration`, which samples with transformers here.

    `server` is its model config, and `fills` the presence penalty that it gives a request with none.
    `adds` are TRL's own `generation_kwargs`, and `error` is added to each logprob.
    """
    config = {"logprobs_mode": "processed_logprobs", "generation_config": "auto", "model": "/on/the/server"}
    config |= {"override_generation_config": {}, "return_sampling_mask": replays} | server

    class Generation(types.SimpleNamespace):
        def __init__(self, **settings):
            client = types.SimpleNamespace(get_server_info=lambda: {"model_config": config})
            super().__init__(**settings, vllm_client=client)
            self.generation_kwargs = (adds or {}) | (self.generation_kwargs or {})

        def sync_weights(self):
            pass

        def sleep(self):
            pass

        def generate(self, prompts, **_):
            self.presence = self.generation_kwargs.get("presence_penalty", fills)
            settings = {"temperature": self.temperature, "top_p": self.top_p, "presence": self.presence}
            settings["repetition_penalty"] = self.generation_kwargs.get("repetition_penalty", 1.0)
            settings["raw"] = config["logprobs_mode"] == "raw_logprobs"
            completions, logprobs, sets = generate(self, prompts, **settings | (narrower or {}))
            logprobs = [[[value + error] for value in row] for row in logprobs]
            results = prompts, completions, None if self.logprobs is None else logprobs, None
            if Version(trl.__version__) >= Version("1.17"):
                results += (sets if getattr(self, "return_sampling_mask", False) else None,)
            return results

    for module in ("grpo_trainer", "rloo_trainer"):
        monkeypatch.setattr(f"trl.trainer.{module}.VLLMGeneration", Generation)
    monkeypatch.setattr("trl.trainer.grpo_trainer.is_vllm_available", lambda **_: replays, raising=False)
    monkeypatch.setattr("nemo_logprobs.compat.trl.sampler.vllm_version", lambda: "0.35.0")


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
    config, extras = trl.RLOOConfig, {}
    if issubclass(cls, trl.GRPOTrainer):
        config, extras = trl.GRPOConfig, {"rollout_func": None if settings.get("use_vllm") else rollout_func}
    if "sample_grad_below" in settings:
        extras["sample_grad_below"] = settings.pop("sample_grad_below")
    args = config(str(folder), **SMALL_RUN | {"beta": 0.04} | settings)
    trainer = cls(model, reward, args, prompts(), peft_config=peft_config, **extras)
    gradients = Gradients()
    if trainer.accelerator.num_processes == 1:
        trainer.add_callback(gradients)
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


def ratio_error(trainer):
    """By TRL's own metric of its trainer against its sampler."""
    name = "sampling/raw_importance_sampling_ratio"
    if f"{name}/min" not in trainer.state.log_history[0]:  # an older TRL
        name = name.replace("raw_", "")
    return max(abs(ratio - 1) for end in ("min", "max") for ratio in logged(trainer, f"{name}/{end}"))


def dumped(trainer, path):
    """Trains, and returns the first batch with the largest error of its trainer's logprobs."""
    trainer.dump_next_batch(path)
    trainer.train()
    rollouts = list(read_rollouts(path))
    pairs = [pair for one in rollouts for pair in zip(one.logprobs, one.trainer_logprobs, strict=True)]
    return rollouts, max(abs(theirs - ours) for theirs, ours in pairs if ours is not None)


def assert_same_training(ours, stock):
    for name in ("loss", "kl", "entropy"):
        torch.testing.assert_close(logged(ours, name), logged(stock, name), atol=1e-5, rtol=0)
    assert all(gradient.norm() > 1e-3 for gradient in stock.gradients)
    torch.testing.assert_close(ours.gradients, stock.gradients, atol=1e-5, rtol=1e-4)


def perturb(model):
    """Moves a policy away from its reference."""
    noise = torch.Generator().manual_seed(1)
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=noise)
