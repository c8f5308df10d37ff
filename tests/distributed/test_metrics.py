import math

import pytest
import torch

from nemo_logprobs import Sampling, token_logprobs
from nemo_logprobs.metrics import importance_weights, mismatch_metrics


def batch(rows=7):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(rows, 9, 12, generator=generator)
    targets = torch.randint(12, (rows, 9), generator=generator)
    sampler = -3 * torch.rand(rows, 9, generator=generator)
    mask = torch.rand(rows, 9, generator=generator) < torch.linspace(0.1, 1, rows)[:, None]
    return logits, targets, sampler, mask


def metrics(logits, targets, sampler, mask, group=None):
    out = token_logprobs(logits, targets, Sampling(top_p=0.8), unfiltered=True, backend="torch")
    return mismatch_metrics(out, sampler, mask, group=group)


def test_two_tokens_worked_by_hand():
    trainer, sampler = torch.tensor([[0.4, 0.1, math.nan], [0.2, 0.4, 0.5]], dtype=torch.float64).log()
    assert mismatch_metrics(trainer, sampler, torch.tensor([1, 1, 0])) == pytest.approx(
        {  # The ratios are 2 and 1/4.
            "tokens": 2,
            "non_finite_rate": 0,
            "mean_error": -math.log(2) / 2,
            "max_abs_error": math.log(4),
            "token_mult_prob_error": 3,
            "gen_kl_error": 0.125 + math.log(2) / 2,
            "k3_kl": 0.125 + math.log(2) / 2,
            "policy_kl_error": 1.25 - math.log(2) / 2,
            "sampling_importance_ratio": 1.125,
            "rollout_probs_diff_mean": 0.25,
            "rollout_is_eff_sample_size": 1.125**2 / 2.03125,
            "sampling_logp_difference": 1.5 * math.log(2),
        }
    )


def test_one_bad_sequence_does_not_hide_in_the_mean():
    ratios = torch.tensor([[1.0, 1, 1], [1 / 4, 1 / 2, 9], [2, 2, 0], [5, 5, 5]], dtype=torch.float64)
    mask = torch.tensor([[1, 1, 1], [1, 1, 0], [1, 1, 1], [0, 0, 0]])
    arguments = ratios.log() - 3, torch.full_like(ratios, -3), mask
    expected = {
        "max_seq_mult_prob_error": 3,
        "mean_seq_mult_prob_error": 2,
        "num_masked_seqs_by_logprob_error": 2,  # the second, and the third for its -inf
        "log_ppl_diff_max": math.log(8) / 2,
        "log_ppl_diff_min": -math.log(2),
    }
    found = mismatch_metrics(*arguments)
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    lenient = mismatch_metrics(*arguments, seq_logprob_error_threshold=3.5)
    assert lenient["num_masked_seqs_by_logprob_error"] == 1
    with pytest.raises(ValueError, match=r"seq_logprob_error_threshold is 0\.1"):
        mismatch_metrics(*arguments, seq_logprob_error_threshold=0.1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[4, 0.25, 1, 0], [3, 1, 0, 0]]),
        ({"upper": 2, "lower": 0.5}, [[2, 0.5, 1, 0], [2, 1, 0.5, 0]]),
        ({"upper": 3.5, "lower": 0.5, "mode": "mask"}, [[0, 0, 1, 0], [3, 1, 0, 0]]),
        ({"level": "sequence"}, [[1, 1, 1, 0], [0, 0, 0, 0]]),
        ({"level": "sequence", "upper": 0.8, "lower": 0.1}, [[0.8, 0.8, 0.8, 0], [0.1, 0.1, 0.1, 0]]),
    ],
)
def test_importance_weights_worked_by_hand(options, expected):
    trainer = torch.tensor([[0.8, 0.1, 0.3, math.nan], [0.6, 0, 0, 1]]).log().requires_grad_()
    sampler = torch.tensor([[0.2, 0.4, math.nan, 0.5], [0.2, 0, 0.5, 0]]).log()
    weights = importance_weights(trainer, sampler, torch.tensor([[1, 1, 1, 0]] * 2), **options)
    torch.testing.assert_close(weights, torch.tensor(expected, dtype=torch.float32))
    assert not weights.requires_grad


@pytest.mark.parametrize("mode", ["truncate", "mask"])
def test_weights_are_not_rounded_to_16_bits_and_hide_no_nan_of_the_trainers(mode):
    trainer = torch.tensor([-(2.0**-10), math.nan]).bfloat16()
    weights = importance_weights(trainer, torch.zeros_like(trainer), torch.ones(2), upper=2, mode=mode)
    torch.testing.assert_close(weights, trainer.float().exp(), equal_nan=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sampler": torch.zeros(2)}, r"sampler has shape \[2\]"),
        ({"mask": None}, "mask is a NoneType"),
        ({"level": "batch"}, "level is 'batch'"),
        ({"level": "sequence"}, "a row for each sequence"),
        ({"mode": "clip"}, "mode is 'clip'"),
        ({"lower": -1}, "lower is -1"),
        ({"upper": math.nan}, "upper is nan"),
        ({"upper": "2"}, "upper is '2'"),
        ({"upper": 0.5, "lower": 2}, "upper is 0.5.*at least 2"),
    ],
)
def test_bad_arguments_for_weights(changes, message):
    arguments = {"trainer": torch.zeros(3), "sampler": torch.zeros(3), "mask": torch.ones(3)}
    with pytest.raises(ValueError, match=message):
        importance_weights(**arguments | changes)


@pytest.mark.parametrize(("outside", "non_finite"), [("include", 0), ("-inf", 1 / 3)])
def test_outside_tokens_are_counted_and_leave_the_kept_mass_alone(outside, non_finite):
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().repeat(3, 1).requires_grad_()
    options = {"outside": outside, "unfiltered": True, "backend": "torch"}
    out = token_logprobs(logits, torch.arange(3), Sampling(top_p=0.75), **options)
    result = mismatch_metrics(out, torch.tensor([0.625, 0.375, 0.15 / 0.95]).log())
    assert result["outside_rate"] == pytest.approx(1 / 3)
    assert result["kept_mass"] == pytest.approx(0.8)
    assert result["non_finite_rate"] == pytest.approx(non_finite)
    assert result["token_mult_prob_error"] == pytest.approx(1)


def test_no_tokens_do_not_look_healthy():
    logits, targets, sampler, mask = batch()
    result = metrics(logits, targets, sampler, mask & False)
    assert result.pop("tokens") == 0
    assert all(map(math.isnan, result.values()))


@pytest.mark.parametrize(
    ("sampler", "mask", "message"),
    [
        (torch.zeros(2, 1), None, r"sampler_logprobs has shape \[2, 1\]"),
        ([[0.0]], None, "sampler_logprobs is a list"),
        (torch.zeros(2, 3, dtype=torch.long), None, "sampler_logprobs is torch.int64"),
        (torch.zeros(2, 3), torch.ones(3), r"token_mask has shape \[3\]"),
        (torch.zeros(2, 3), torch.full((2, 3), 0.5), "not weights"),
    ],
)
def test_bad_arguments(sampler, mask, message):
    with pytest.raises(ValueError, match=message):
        mismatch_metrics(torch.zeros(2, 3), sampler, mask)


def test_a_group_must_be_a_group():
    with pytest.raises(ValueError, match="group is 'dp'"):
        mismatch_metrics(torch.zeros(3), torch.zeros(3), group="dp")


def on_unequal_parts(group):
    logits, targets, sampler, mask = batch()
    rows = slice(*[0, 1, 7, 7][group.rank() : group.rank() + 2])
    if group.rank() == 2:  # has rows, and no token to count
        rows, mask = slice(None), mask & False
    return metrics(logits[rows], targets[rows], sampler[rows], mask[rows], group)


@pytest.mark.sizes(2, 3)
def test_a_group_gives_the_metrics_of_its_pooled_tokens(pool, size):
    results = pool.run(size, on_unequal_parts)
    assert results[0] == pytest.approx(metrics(*batch()), rel=1e-12)
    assert all(result == results[0] for result in results)


def with_one_bad_rank(group):
    with pytest.raises(ValueError, match="has shape" if group.rank() else r"on ranks \[1\]"):
        mismatch_metrics(torch.zeros(3), torch.zeros(3 + group.rank()), group=group)


@pytest.mark.sizes(2)
def test_one_ranks_bad_argument_raises_on_all(pool, size):
    pool.run(size, with_one_bad_rank)
