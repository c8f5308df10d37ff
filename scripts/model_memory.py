"""The peak memory of `model_logprobs`, forward and backward, against the size of the logits."""

from __future__ import annotations

import argparse
import functools
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from nemo_logprobs import Sampling
from nemo_logprobs.bench.meters import check_peak_bytes, peak_bytes
from nemo_logprobs.compat.transformers import model_logprobs

LENGTH = 1024
CASES: dict[str, tuple[str, Sampling, dict[str, Any]]] = {
    "Qwen3, no filter": ("qwen3", Sampling(), {}),
    "Qwen3, top-k 50 and top-p 0.95": ("qwen3", Sampling(top_k=50, top_p=0.95), {}),
    "Qwen3, float32 logits, no filter": ("qwen3", Sampling(), {"logits_dtype": torch.float32}),
    "Gemma 3 with a soft cap, no filter": ("gemma3_text", Sampling(), {}),
    "Gemma 2, no filter": ("gemma2", Sampling(), {}),
}


def step(model: Any, ids: Tensor, sampling: Sampling, options: dict[str, Any]) -> None:
    model_logprobs(model, ids, sampling, **options).logprobs.sum().backward()
    model.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=16, help=f"of {LENGTH} tokens each")
    parser.add_argument("--vocab", type=int, default=151_936)
    parser.add_argument("--hidden", type=int, default=32)
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    check_peak_bytes(args.device)

    sizes = {"vocab_size": args.vocab, "hidden_size": args.hidden, "intermediate_size": args.hidden}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
    torch.manual_seed(0)
    ids = torch.randint(args.vocab, (args.sequences, LENGTH), device=args.device)
    for name, (kind, sampling, options) in CASES.items():
        cap = {"final_logit_softcapping": 30.0} if kind.startswith("gemma") else {}
        config = AutoConfig.for_model(kind, **sizes, **cap)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(args.device)
        step(model, ids[:1, :8], sampling, options)  # so that no kernel is compiled while measuring
        peak = peak_bytes(functools.partial(step, model, ids, sampling, options), args.device)
        logits = ids.numel() * args.vocab * options.get("logits_dtype", torch.bfloat16).itemsize
        print(f"{name}: {peak / 1e6:,.0f} MB, {peak / logits:.1%} of the logits' {logits / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
