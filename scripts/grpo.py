"""GRPO on one-digit sums, with the vocabulary split over the ranks. It prints a JSON line per update.

    torchrun --standalone --nproc-per-node 2 scripts/grpo.py

transformers' `generate` stands in for the inference engine, so none of the sampling is our code.
"""

import argparse
import json
import os
import re
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_logprobs import TokenLogprobs
from nemo_logprobs.compat.transformers import model_logprobs
from nemo_logprobs.metrics import mismatch_metrics
from nemo_logprobs.policy import SamplingLogprobsMixin, load_sampling

CLIP, KL_WEIGHT, MAX_NEW_TOKENS = 0.2, 0.02, 10


class Worker(SamplingLogprobsMixin):
    """A model whose embedding and head are sharded by token, so that no rank has a whole row of logits."""

    def __init__(self, name: str, generation: dict[str, Any], mesh: DeviceMesh, fused: bool = False) -> None:
        self.cfg, self.fused = {"generation": generation}, fused
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(mesh.device_type)
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        tied = head.weight is embedding.weight
        parallelize_module(embedding, mesh, RowwiseParallel(input_layouts=Replicate()))
        parallelize_module(head, mesh, ColwiseParallel(output_layouts=Shard(-1), use_local_output=False))
        if tied:  # sharding gave each of the two a parameter of its own
            head.weight = embedding.weight

    def score(self, ids: Tensor, mask: Tensor, **options: Any) -> TokenLogprobs:
        if self.fused:
            sampling = load_sampling(self.cfg["generation"]).reported
            return model_logprobs(self.model, ids, sampling, token_mask=mask, **options)
        logits = self.model(ids, use_cache=False).logits
        return self.compute_logprobs(logits, ids, token_mask=mask, **options)


class Sampler:
    """A whole copy of the model on each rank, as an inference engine would hold."""

    def __init__(self, name: str, generation: dict[str, Any], device: str) -> None:
        self.generation = generation
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def refit(self, policy: Worker) -> None:
        weights = policy.model.state_dict()
        self.model.load_state_dict(
            {k: w.full_tensor() if isinstance(w, DTensor) else w for k, w in weights.items()}
        )

    def sample(self, sums: list[list[int]]) -> list[Tensor]:
        """Ids, the mask of sampled tokens, their logprobs, and rewards. The prompts are all of one length."""
        system = {"role": "system", "content": "Be brief."}
        chats = [[system, {"role": "user", "content": f"{a} + {b} ="}] for a, b in sums]
        prompts = self.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        ).to(self.model.device)
        out = self.model.generate(
            **prompts, **self.generation, output_scores=True, return_dict_in_generate=True
        )
        logprobs = self.model.compute_transition_scores(out.sequences, out.scores, normalize_logits=True)

        start = prompts.input_ids.shape[1]
        tokens = out.sequences[:, start:]
        is_end = (tokens == self.tokenizer.eos_token_id).long()
        mask = is_end.cumsum(1) == is_end  # up to and including the first end of text
        texts = self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
        right = [
            re.findall(r"\d+", text)[-1:] == [str(a + b)] for text, (a, b) in zip(texts, sums, strict=True)
        ]
        rewards = torch.tensor(right, device=mask.device) & is_end.any(1)  # the right sum, and then it stops

        rest = MAX_NEW_TOKENS - tokens.shape[1]
        logprobs = pad(logprobs.where(mask, 0), (start, rest))
        return [pad(out.sequences, (0, rest)), pad(mask.float(), (start, rest)), logprobs, rewards.float()]


def gather(part: Tensor) -> Tensor:
    parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, part)
    return torch.cat(parts)


def train(args: argparse.Namespace, mesh: DeviceMesh) -> Worker:
    generation = {
        "do_sample": True,
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": 0,  # transformers' default is 50
        "min_p": None,  # stated, like the penalty, so that a checkpoint's own default cannot apply
        "repetition_penalty": 1.0,
        "max_new_tokens": MAX_NEW_TOKENS,
    }
    policy, reference = (Worker(args.model, generation, mesh, args.fused_head) for _ in range(2))
    sampler = Sampler(args.model, generation, mesh.device_type)
    parameters = list(policy.model.parameters())
    sharded = [p for p in parameters if isinstance(p, DTensor)]
    whole = [p for p in parameters if not isinstance(p, DTensor)]
    optimizer = torch.optim.Adam([{"params": sharded}, {"params": whole}], lr=args.lr, fused=True)
    torch.manual_seed(args.seed * mesh.size() + dist.get_rank())  # each rank samples a part of the batch

    for step in range(args.steps):
        started = time.perf_counter()
        sampler.refit(policy)
        sums = torch.randint(1, 10, (args.prompts, 2)).repeat_interleave(args.group_size, dim=0)
        ids, mask, sampled, rewards = map(gather, sampler.sample(sums.tolist()))
        groups = rewards.view(-1, args.group_size)
        advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)
        advantages = advantages.view(-1, 1)
        with torch.no_grad():
            anchor = reference.score(ids, mask, reference=True).logprobs

        for epoch in range(args.epochs):
            out = policy.score(ids, mask, unfiltered=True, sample_grad_below=args.sample_grad_below)
            ratio = (out.logprobs - sampled).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            gap = anchor - out.unfiltered_logprobs
            loss = ((KL_WEIGHT * (gap.exp() - gap - 1) - gain) * mask).sum() / mask.sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            norms = [torch.nn.utils.get_total_norm([p.grad for p in part]) for part in (sharded, whole)]
            ours, unfiltered = (mismatch_metrics(x, sampled, mask) for x in (out, out.unfiltered_logprobs))
            log = {
                "step": step,
                "epoch": epoch,
                "seconds": time.perf_counter() - started,  # since the step began, sampling included
                "reward": rewards.mean().item(),
                "loss": loss.item(),
                "grad_norm": norms[0].full_tensor().hypot(norms[1]).item(),
                "ratio": ours["sampling_importance_ratio"],
                "unfiltered_ratio": unfiltered["sampling_importance_ratio"],
                "unfiltered_max_abs_error": unfiltered["max_abs_error"],
                **{
                    name: ours[name]
                    for name in ("max_abs_error", "outside_rate", "non_finite_rate", "tokens")
                },
            }
            if dist.get_rank() == 0:
                print(json.dumps(log), flush=True)
    return policy


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--steps", type=int, default=16, help="batches to sample")
    parser.add_argument("--epochs", type=int, default=1, help="updates on each batch")
    parser.add_argument("--prompts", type=int, default=2, help="for each rank, in each batch")
    parser.add_argument("--group-size", type=int, default=4, help="completions of each prompt")
    parser.add_argument("--lr", type=float, default=2e-6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fused-head", action="store_true", help="score from hidden states, with no logits")
    parser.add_argument("--sample-grad-below", type=float, help="with --fused-head: sample its gradient")
    args = parser.parse_args(argv)
    if min(args.steps, args.epochs, args.prompts) < 1 or args.group_size < 2:
        parser.error("--steps, --epochs and --prompts must be at least 1, and --group-size at least 2")
    if args.sample_grad_below is not None and not args.fused_head:
        parser.error("--sample-grad-below needs --fused-head")
    return args


if __name__ == "__main__":
    arguments = parse_arguments()
    if "WORLD_SIZE" not in os.environ:
        raise SystemExit(f"Start this with torchrun --standalone --nproc-per-node 2 {__file__}")
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    train(arguments, init_device_mesh(device, (dist.get_world_size(),)))
    dist.barrier()
    dist.destroy_process_group()
