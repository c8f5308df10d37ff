"""Tiny transformers models, and rollouts drawn from them by the reference."""

import json

import torch

from nemo_logprobs import Sampling, reference

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PARAMS = {"temperature": 0.75, "top_k": 20, "top_p": 0.875}


def tiny_model(kind="llama", std=0.5, **options):
    import transformers

    options = {**SMALL, "vocab_size": 101, "num_key_value_heads": 2, "max_position_embeddings": 64, **options}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=1, eos_token_id=2, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=std)
    return model


def with_lora(model, targets=("lm_head", "q_proj"), **options):
    """The adapters are random, not 0, so that leaving one out shows."""
    import peft

    config = peft.LoraConfig(
        r=4, lora_alpha=8, target_modules=list(targets), init_lora_weights=False, **options
    )
    return peft.get_peft_model(model, config)


def dense_logprobs(model, ids, sampling=Sampling(), mask=None, **inputs):
    """[B, S] logprobs by the reference, from the model's own logits."""
    logits = model(input_ids=ids, use_cache=False, **inputs).logits
    out = reference.token_logprobs(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), sampling)
    return torch.nn.functional.pad(out.logprobs.view(len(ids), -1), (1, 0)).float() * (
        1 if mask is None else mask
    )


def distribution(logits, ids, start, params, targets=None):
    """The logprobs of the tokens after `ids`, [rollouts, length], whose outputs begin at `start`."""
    params, logits = dict(params), logits.double()
    counts = torch.zeros_like(logits).scatter_add_(1, ids[:, start:], logits.new_ones(ids.shape))
    seen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids, True)
    penalty = params.pop("repetition_penalty", 1)
    logits = (logits / penalty).where(logits > 0, logits * penalty).where(seen, logits)
    logits -= params.pop("frequency_penalty", 0) * counts + params.pop("presence_penalty", 0) * counts.sign()
    sampling = Sampling(**params)
    if targets is not None:
        return reference.token_logprobs(logits, targets, sampling).logprobs
    return reference.log_softmax(logits, sampling, reference.kept_mask(logits, sampling))


def draw(model, length, params=PARAMS, prompt=(1, 3), count=1):
    """Rollouts as a file has them, drawn a token at a time."""
    ids, logprobs = torch.tensor([prompt] * count), torch.zeros(count, 0)
    for _ in range(length):
        rows = distribution(model(ids).logits[:, -1], ids, len(prompt), params)
        tokens = rows.exp().multinomial(1)
        ids, logprobs = torch.cat([ids, tokens], 1), torch.cat([logprobs, rows.gather(1, tokens)], 1)
    origin = {"dtype": "float32", "logprobs_mode": "processed_logprobs", "engine_kind": "v1"}
    origin |= {"sampling_params": params, "prompt_token_ids": list(prompt)}
    pairs = zip(ids[:, len(prompt) :].tolist(), logprobs.tolist(), strict=True)
    return [origin | {"token_ids": tokens, "logprobs": values} for tokens, values in pairs]


def rescored(model, rollouts, params, key="logprobs"):
    """The same rollouts, of equal lengths, with `key` computed under other settings."""
    ids = torch.tensor([one["prompt_token_ids"] + one["token_ids"] for one in rollouts])
    logits, start = model(ids).logits, len(rollouts[0]["prompt_token_ids"])
    steps = range(start, ids.shape[1])
    values = torch.stack(
        [distribution(logits[:, t - 1], ids[:, :t], start, params, ids[:, t]) for t in steps]
    )
    return [one | {key: row} for one, row in zip(rollouts, values.T.tolist(), strict=True)]


def changed(rollouts, **keys):
    return [one | keys for one in rollouts]


def write(path, rollouts):
    path.write_text("".join(json.dumps(one) + "\n" for one in rollouts))
    return str(path)
