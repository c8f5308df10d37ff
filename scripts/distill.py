"""On-policy distillation, with both heads split over the ranks. It prints a JSON line per update.

    torchrun --standalone --nproc-per-node 2 scripts/distill.py

The student samples, and learns the teacher's distribution at each position of its own samples. The loss never
holds either model's logits. With no --student, it is the teacher with noise added to its last layer.
"""

import argparse
import json
import os

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear, pad
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from nemo_logprobs import Sampling, linear_divergence

PROMPTS = (
    "The capital of",
    "Once upon a",
    "To make tea,",
    "The sum of",
    "In the winter",
    "My favourite book",
)


@torch.no_grad()
def load(name: str, device: str) -> tuple[PreTrainedModel, Tensor]:
    """A model whose head is a plain product, and a copy of this rank's rows of that head's weight."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    head, ids = model.get_output_embeddings(), torch.arange(4, device=device)[None]
    if not torch.allclose(linear(model.base_model(ids)[0], head.weight), model(ids).logits, atol=1e-3):
        raise SystemExit(f"{name}'s head has a bias, a soft cap or a scale. Pass it to linear_divergence.")
    # Untied from the embedding, and used only for sampling.
    head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
    return model, head.weight.tensor_split(dist.get_world_size())[dist.get_rank()].clone()


def refit(model: PreTrainedModel, shard: Tensor) -> None:
    """Give the sampler every rank's rows, as a trainer would give them to its engine."""
    for rank, part in enumerate(model.get_output_embeddings().weight.tensor_split(dist.get_world_size())):
        dist.broadcast(part.copy_(shard.detach()) if rank == dist.get_rank() else part, rank)


def train(args: argparse.Namespace, device: str) -> None:
    torch.manual_seed(args.seed)  # the same on every rank, so that they draw the same samples
    tokenizer = AutoTokenizer.from_pretrained(args.teacher, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = tokenizer(list(PROMPTS), padding=True, return_tensors="pt").to(device)
    teacher, teacher_head = load(args.teacher, device)
    student, head = load(args.student or args.teacher, device)
    if args.student is None:
        for weight in student.base_model.layers[-1].parameters():
            weight.data += args.noise * weight.data.std() * torch.randn_like(weight)
    optimizer = torch.optim.Adam([head.requires_grad_(), *student.base_model.parameters()], lr=args.lr)
    settings = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p}

    for step in range(args.steps):
        refit(student, head)
        lengths = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens}
        ids = student.generate(**prompts, **settings, **lengths, do_sample=True)
        dist.broadcast(ids, 0)
        attended = pad(prompts.attention_mask, (0, args.tokens), value=1)
        inputs = {"attention_mask": attended, "position_ids": (attended.cumsum(1) - 1).clamp(min=0)}
        hidden = student.base_model(ids, **inputs).last_hidden_state
        with torch.no_grad():
            teacher_hidden = teacher.base_model(ids, **inputs).last_hidden_state

        sampled_from = torch.zeros_like(ids, dtype=torch.bool)
        sampled_from[:, -args.tokens - 1 : -1] = True
        each = linear_divergence(
            hidden,
            head,
            teacher_hidden,
            teacher_head,
            Sampling(**settings),
            kind=args.kind,
            mask=sampled_from,
            group=dist.group.WORLD,
        )
        loss = each.sum() / sampled_from.sum()
        optimizer.zero_grad()
        loss.backward()  # Every rank gets the whole gradient of `hidden`, so their bodies stay equal.
        optimizer.step()
        if dist.get_rank() == 0:
            print(json.dumps({"step": step, "divergence": loss.item()}), flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--student", help="a model with the same vocabulary")
    parser.add_argument(
        "--noise", type=float, default=0.5, help="with no --student, as a share of the weights"
    )
    parser.add_argument("--kind", choices=("reverse_kl", "forward_kl", "jsd"), default="reverse_kl")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--top-k", type=int, default=20)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=24, help="to sample after each prompt")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse_arguments()
    if "WORLD_SIZE" not in os.environ:
        raise SystemExit(f"Start this with torchrun --standalone --nproc-per-node 2 {__file__}")
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(arguments, "cuda" if on_gpu else "cpu")
    dist.barrier()
    dist.destroy_process_group()
