"""The lines that docs/trainers.md tells a user to write, given what each trainer has in scope there."""

from types import SimpleNamespace

import pytest
import torch
from megatron_groups import megatron_groups
from snippets import blocks, run_snippets

from nemo_logprobs import Sampling, reference, token_logprobs
from nemo_logprobs.policy import SamplingLogprobsMixin, load_sampling

PAGE = "docs/trainers.md"
LOGITS = torch.randn(2, 4, 30, generator=torch.Generator().manual_seed(0))
IDS = LOGITS.argmax(-1).roll(1, 1)
ROWS, TARGETS = LOGITS[:, :-1].flatten(0, 1), IDS[:, 1:].flatten()


def expect(found, temperature):
    wanted = reference.token_logprobs(ROWS, TARGETS, Sampling(temperature=temperature, top_p=0.9)).logprobs
    torch.testing.assert_close(found.flatten(), wanted.float())


def test_nemo_rl():
    worker = SamplingLogprobsMixin()
    worker.cfg = {"generation": {"top_p": 0.9, "vllm_cfg": {"logprobs_mode": "processed_logprobs"}}}
    data = {"input_ids": IDS, "token_mask": torch.ones_like(IDS)}
    names = run_snippets(PAGE, self=worker, logits=LOGITS, input_ids=IDS, seq_index=None, data=data)
    expect(names["logprobs"][:, 1:], 1)
    expect(names["next_token_logprobs"], 1)


def run_diffs(_):
    from megatron.core import parallel_state

    names = {"Sampling": Sampling, "token_logprobs": token_logprobs, "load_sampling": load_sampling}
    diffs = iter(blocks(PAGE, "diff"))

    def run(**scope):
        names.update(scope)
        exec("\n".join(line[1:] for line in next(diffs).splitlines() if line.startswith("+")), names)
        return names

    with megatron_groups(1):
        expect(-run(logits=ROWS, labels=TARGETS)["loss"], 0.7)
        config = SimpleNamespace(top_k=-1, top_p=0.9)
        verl = run(rollout_config=config, mpu=parallel_state, logits_bak=ROWS, label=TARGETS, ret={})
        expect(verl["ret"]["log_probs"], 1)
        expect(run(logits_rmpad=ROWS, input_ids_rmpad_rolled=TARGETS)["log_probs"], 1)
        slime = SimpleNamespace(rollout_top_k=-1, rollout_top_p=0.9)
        expect(run(args=slime, full_tokens=TARGETS, with_entropy=True)["log_prob_full"], 1)
    trl = SimpleNamespace(args=SimpleNamespace(temperature=0.7, top_p=0.9, top_k=0, use_vllm=True))
    expect(run(self=trl, completion_ids=TARGETS)["logps"], 0.7)
    scope = {"model": SimpleNamespace, "model_inputs": {"logits": LOGITS}, "labels": IDS, "logits_to_keep": 3}
    expect(run(torch=torch, all_logps=[], **scope)["all_logps"][0], 0.7)
    assert next(diffs, None) is None


@pytest.mark.sizes(1)
def test_the_other_trainers(pool, size):
    pool.run(pool.size, run_diffs)
