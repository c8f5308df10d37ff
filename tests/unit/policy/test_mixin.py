"""The mixin on one process, against a token-by-token sampler and the reference definition."""

import math
import pickle
import re
import types
import warnings

import pytest
import torch
from torch.profiler import profile
from workers import EDITS, FILTERS, VOCAB, Worker, v0

from nemo_logprobs import KeptSets, Sampling, reference, token_logprobs
from nemo_logprobs.edits import Edits, validate
from nemo_logprobs.policy import SamplingLogprobsMixin

FLOATS = ("logprobs", "entropy", "unfiltered_logprobs", "unfiltered_entropy")


@pytest.fixture(autouse=True)
def default_engine(monkeypatch):
    monkeypatch.delenv("NRL_VLLM_USE_V1", raising=False)


def batch(dtype=torch.float32, device="cpu"):
    """Few distinct ids, so that they repeat and form bad words. The first sequence has two requests."""
    generator = torch.Generator().manual_seed(0)
    logits = (2 * torch.randn(3, 16, VOCAB, generator=generator)).to(device, dtype).requires_grad_()
    ids, mask = torch.randint(3, (3, 16), generator=generator), torch.zeros(3, 16, dtype=torch.int64)
    ids[:, 1], ids[0, 8], ids[1, 9], ids[2, :2] = 7, 4, 11, -100
    mask[0, 3:8] = mask[0, 10:] = mask[1, 2:13] = mask[2, 5:] = 1
    return logits, ids.to(device), mask.to(device)


def edited(row, prompt, output, edits):
    """What a sampler does for one token of one request."""
    values, penalty = [], edits.get("repetition_penalty", 1)
    for token, value in enumerate(row):
        value = value + edits.get("logit_bias", {}).get(token, 0)
        if token in prompt + output:
            value = value / penalty if value > 0 else value * penalty
        value = value - edits.get("frequency_penalty", 0) * output.count(token)
        value = value - edits.get("presence_penalty", 0) * (token in output)
        banned = token not in edits.get("allowed_token_ids", [token])
        banned |= any([*output, token][-len(word) :] == word for word in edits.get("bad_words", []))
        banned |= len(output) < edits.get("min_tokens", 0) and token in edits["stop_token_ids"]
        values.append(value.new_tensor(-math.inf) if banned else value)
    return torch.stack(values)


def token_by_token(logits, ids, mask, sampling, edits):
    """The reference's results for the tokens under the mask, in order."""
    rows = []
    for sequence, position in mask.nonzero().tolist():
        start = max(i for i in range(position) if not mask[sequence, i]) + 1
        before = ids[sequence, :position].tolist()
        rows.append(edited(logits[sequence, position - 1].double(), before[:start], before[start:], edits))
    return reference.token_logprobs(torch.stack(rows), ids[mask == 1], sampling)


def gradient(values, logits):
    upstream = torch.randn(values.shape, generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad(values, logits, upstream.to(values), retain_graph=True)[0]


def close(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("tempered", [False, True], ids=["untempered", "tempered"])
@pytest.mark.parametrize("edits", EDITS.values(), ids=EDITS)
def test_values_and_gradients(engine, edits, tempered):
    logits, ids, mask = batch(device=engine["device"])
    given, before = logits / 0.7 if tempered else logits, [x.detach().clone() for x in (logits, ids, mask)]
    out = v0(**FILTERS, **edits).compute_logprobs(
        given,
        ids,
        token_mask=mask,
        tempered=tempered,
        entropy=True,
        unfiltered=True,
        backend=engine["backend"],
    )
    expected = token_by_token(logits, ids, mask, Sampling(**FILTERS), edits)
    unedited = token_by_token(logits, ids, mask, Sampling(**FILTERS), {})
    assert not edits or not torch.allclose(expected.logprobs, unedited.logprobs, atol=0.01)

    on = mask == 1
    for name in FLOATS:
        ours, theirs = getattr(out, name), getattr(unedited if "unfiltered" in name else expected, name)
        assert ours.shape == ids.shape and not ours[~on].any()
        close(ours[on], theirs)
        close(gradient(ours[on], logits), gradient(theirs, logits))
    assert torch.equal(out.in_support[on], expected.in_support) and out.in_support[~on].all()
    assert torch.equal(out.num_kept[on], expected.num_kept) and not out.num_kept[~on].any()
    assert all(map(torch.equal, before, (logits, ids, mask)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_edits_are_not_rounded_to_the_logits_dtype(dtype):
    logits, ids, mask = batch(dtype)
    out = v0(**FILTERS, **EDITS["all"]).compute_logprobs(logits, ids, token_mask=mask).logprobs
    close(out[mask == 1], token_by_token(logits, ids, mask, Sampling(**FILTERS), EDITS["all"]).logprobs)
    assert gradient(out, logits).isfinite().all()


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_edits_on_long_transposed_sequences(dtype, inplace):
    """Several chunks of several blocks, whose edges fall inside requests."""
    generator = torch.Generator().manual_seed(0)
    leaf = (2 * torch.randn(70, 2, VOCAB, generator=generator)).to(dtype).requires_grad_()
    ids = torch.tensor([0, 1, 4, 7, 11])[torch.randint(5, (2, 70), generator=generator)]
    mask = (torch.arange(70) % 31 > 1).long().expand(2, -1)
    logits = leaf.clone().transpose(0, 1)
    theirs = token_by_token(leaf.transpose(0, 1), ids, mask, Sampling(**FILTERS), EDITS["all"]).logprobs
    worker = v0(**FILTERS, **EDITS["all"])
    ours = worker.compute_logprobs(logits, ids, token_mask=mask, inplace_backward=inplace).logprobs[mask == 1]
    close(ours, theirs)
    found = gradient(ours, leaf)
    torch.testing.assert_close(found, gradient(theirs, leaf), rtol=torch.finfo(dtype).eps, atol=1e-5)
    assert torch.equal(logits.transpose(0, 1), found if inplace else leaf)


def test_a_penalty_is_not_ignored():
    logits, ids, mask = torch.tensor([[[2.0, 1, 0]] * 2]), torch.tensor([[0, 0]]), torch.tensor([[0, 1]])
    out = v0(repetition_penalty=1.1).compute_logprobs(logits, ids, token_mask=mask)
    close(out.logprobs, torch.tensor([[0, -0.472222]]))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.sample(1)
def test_edits_cost_less_than_one_copy(dtype, inplace):
    generator = torch.Generator().manual_seed(0)
    logits = (5 * torch.randn(2, 256, 8192, generator=generator)).to(dtype).requires_grad_()
    ids = torch.randint(8192, (2, 256), generator=generator)

    def peak(edits):
        with profile(profile_memory=True) as run:
            out = v0(top_k=5, **edits).compute_logprobs(
                logits, ids, token_mask=ids >= 0, backend="numba", inplace_backward=inplace and bool(edits)
            )
            torch.autograd.grad(out.logprobs.sum(), logits)
        events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        sizes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
        return sizes.cumsum(0).max().item() / logits.nbytes

    plain = peak({})
    assert plain >= 1  # the gradient
    assert peak(EDITS["all"]) - plain < (0 if inplace else 0.8)


RAW, TEMPERED, FILTERED = Sampling(), Sampling(temperature=0.7), Sampling(**FILTERS)
REPORTED = {"distribution": "reported"}
PROCESSED = {**FILTERS, "vllm_cfg": {"logprobs_mode": "processed_logprobs"}}


@pytest.mark.filterwarnings("ignore:.*raw_logprobs")
@pytest.mark.parametrize("tempered", [False, True], ids=["untempered", "tempered"])
@pytest.mark.parametrize(
    ("generation", "use_v1", "keywords", "expected"),
    [
        (FILTERS, "0", {}, FILTERED),
        (FILTERS, "0", REPORTED, FILTERED),
        (FILTERS, "1", REPORTED, RAW),
        (FILTERS, None, REPORTED, RAW),
        (FILTERS, None, {}, FILTERED),
        (PROCESSED, None, REPORTED, FILTERED),
        (FILTERS, None, {"distribution": "drawn"}, FILTERED),
        (FILTERS, None, {"reference": True, **REPORTED}, RAW),
        (FILTERS, None, {"reference": True}, TEMPERED),
        ({**PROCESSED, **EDITS["all"]}, None, {"reference": True}, TEMPERED),
        ({**FILTERS, **EDITS["all"]}, None, REPORTED, RAW),
        ({**PROCESSED, "temperature": 0}, None, {}, RAW),
        ({"temperature": 0.005}, "0", {}, Sampling(temperature=0.01)),
        (
            {"temperature": 0.7, "vllm_cfg": {"precision": "bfloat16"}},
            "0",
            {},
            Sampling(temperature=0.69921875),
        ),
        (None, "0", {}, RAW),
    ],
)
def test_which_distribution(monkeypatch, generation, use_v1, keywords, expected, tempered):
    if use_v1:
        monkeypatch.setenv("NRL_VLLM_USE_V1", use_v1)
    logits, ids, _ = batch(torch.float64)
    divisor = ((generation or {}).get("temperature") or 1) if tempered else 1
    out = Worker(generation).compute_logprobs(logits / divisor, ids, tempered=tempered, **keywords).logprobs
    close(out[:, 1:], token_logprobs(logits[:, :-1], ids[:, 1:], expected).logprobs)
    assert not out[:, 0].any()


@pytest.mark.parametrize(
    ("generation", "keywords", "count"),
    [
        (FILTERS, {}, 1),
        (FILTERS, REPORTED, 1),
        (EDITS["presence"], {}, 1),
        (FILTERS, {"distribution": "drawn"}, 0),
        (PROCESSED, {}, 0),
        ({"temperature": 1.0, "top_p": 1.0, "top_k": None}, {}, 0),
        ({"temperature": 0.0}, {}, 0),
    ],
)
def test_raw_logprobs_warn_once(generation, keywords, count):
    worker, (logits, ids, mask) = Worker({"backend": "vllm", **generation}), batch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            worker.compute_logprobs(logits, ids, token_mask=mask, **keywords)
    assert [("processed_logprobs" in str(w.message), w.filename) for w in caught] == [
        (True, __file__)
    ] * count


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"engine_kind": "sglang"}, "SGLang's logprobs leave out top_k, top_p, so .* old logprobs from"),
        ({"engine_version": "0.10.1"}, "leave out temperature, top_k, top_p, .* 0.10.2 or later"),
    ],
)
def test_the_warning_says_what_is_left_out(overrides, message):
    with pytest.warns(UserWarning, match=message):
        Worker(PROCESSED, **overrides).compute_logprobs(*batch()[:2])


def test_by_default_the_expected_score_is_zero_though_the_engine_reports_raw_logprobs():
    """What makes a policy gradient unbiased: the mean of grad log p(token), over the engine's draws."""
    row = torch.tensor([0.4, 0.3, 0.2, 0.1]).log().requires_grad_()
    ids = torch.arange(4)[:, None].expand(4, 2)
    draws = torch.tensor([4, 3, 2, 0]) / 9
    worker = Worker({"backend": "vllm", "top_p": 0.85})
    for keywords, message, norm in (({}, "not from the engine", 0), (REPORTED, "biased", 0.1165)):
        with pytest.warns(UserWarning, match=message):
            scores = worker.compute_logprobs(row.expand(4, 2, 4), ids, **keywords).logprobs[:, 1]
        assert torch.autograd.grad(scores @ draws, row)[0].norm().item() == pytest.approx(norm, abs=1e-4)


def test_tempered_logits_were_divided_by_the_configs_number_in_any_spelling():
    logits, ids, _ = batch(torch.float64)
    out = v0(sampling_params={"Temperature": 0.005}).compute_logprobs(logits / 0.005, ids, tempered=True)
    close(out.logprobs, v0(temperature=0.01).compute_logprobs(logits, ids).logprobs)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"cfg": {"generaton": FILTERS}}, "If you meant generation"),
        ({"cfg": {"policy": {"generation": FILTERS}}}, "under policy.generation"),
        ({"cfg": {"generation": "no/such.yaml"}}, "no/such.yaml"),
        ({"cfg": "run.yaml"}, "cfg is the path run.yaml"),
        ({"sampling_overrides": {"engine": "v0"}}, "sampling_overrides is {'engine'"),
    ],
)
def test_a_config_that_cannot_be_used_is_an_error(attributes, message):
    worker = v0(**FILTERS)
    vars(worker).update(attributes)
    with pytest.raises(ValueError, match=message):
        worker.compute_logprobs(*batch()[:2])


class Bare(SamplingLogprobsMixin):
    pass


def test_needs_no_init_pickles_and_follows_its_config():
    worker, (logits, ids, _) = Bare(), batch()
    with pytest.raises(ValueError, match="Bare has no cfg"):
        worker.compute_logprobs(logits, ids)
    worker.cfg = {}
    assert worker._get_top_k_top_p_params() == (None, None)
    worker.cfg = types.SimpleNamespace(generation=dict(PROCESSED))
    assert worker._get_top_k_top_p_params() == (8, 0.9)
    first = worker.compute_logprobs(logits, ids).logprobs
    assert torch.equal(pickle.loads(pickle.dumps(worker)).compute_logprobs(logits, ids).logprobs, first)
    worker.cfg.generation.update(top_k=-1, top_p=1.0)
    assert worker._get_top_k_top_p_params() == (None, None)
    with pytest.warns(UserWarning, match="raw_logprobs"):
        assert Worker(FILTERS)._get_top_k_top_p_params() == (None, None)


def test_labels_do_not_cross_a_packing_boundary():
    logits = torch.randn(1, 5, VOCAB, generator=torch.Generator().manual_seed(0))
    raw, bounds = logits[0].log_softmax(1), torch.tensor([0, 3, 5])
    packed = Worker(None).compute_logprobs(logits, torch.tensor([[4, 5, 6, 7, 8]]), cu_seqlens=bounds)
    close(packed.logprobs, torch.tensor([[0, raw[0, 5], raw[1, 6], 0, raw[3, 8]]]))
    unpacked = Worker(None).compute_logprobs(logits, torch.tensor([[4, 5, 6], [7, 8, 0]]), cu_seqlens=bounds)
    close(unpacked.logprobs, torch.tensor([[0, raw[0, 5], raw[1, 6]], [0, raw[3, 8], 0]]))


def test_history_does_not_cross_a_packing_boundary():
    worker, (logits, ids, mask) = v0(**FILTERS, **EDITS["all"]), batch()
    mask[1, :2] = 1  # so that one run of the packed mask covers two sequences
    bounds = torch.tensor([0, 16, 16, 32, 48], dtype=torch.int32)
    packed = worker.compute_logprobs(
        logits.view(1, 48, VOCAB), ids.view(1, 48), token_mask=mask.view(1, 48), cu_seqlens=bounds
    )
    assert torch.equal(
        packed.logprobs.view(3, 16), worker.compute_logprobs(logits, ids, token_mask=mask).logprobs
    )


@pytest.mark.parametrize("edits", ["none", "all"])
@pytest.mark.parametrize("shape", [(0, 4), (2, 0), (2, 1), (2, 4)], ids=str)
def test_nothing_to_score(shape, edits):
    logits, ids = torch.ones(*shape, VOCAB, requires_grad=True), torch.zeros(shape, dtype=torch.int64)
    out = v0(**FILTERS, **EDITS[edits]).compute_logprobs(logits, ids, token_mask=ids).logprobs
    assert out.shape == shape and not out.any() and not gradient(out, logits).any()


IDS, ONES = torch.zeros(2, 4, dtype=torch.int64), torch.ones(2, 4)
PACKED = {"logits": torch.zeros(1, 8, VOCAB)}
BAD = {
    "logits is a torch.float32 tensor of shape (8, 12)": {"logits": torch.zeros(8, VOCAB)},
    "logits is of type NoneType": {"logits": None},
    "input_ids is of type list": {"input_ids": IDS.tolist()},
    "input_ids is a torch.float32": {"input_ids": ONES},
    "logits have 2 x 3 rows": {"logits": torch.zeros(2, 3, VOCAB)},
    "holds the id 12": {"input_ids": IDS + VOCAB},
    "token_mask is a torch.float32 tensor of shape (2, 3)": {"token_mask": ONES[:, 1:]},
    "values other than 0 and 1": {"token_mask": ONES / 2},
    "distribution is 'raw'": {"distribution": "raw"},
    "tempered is 0.7": {"tempered": 0.7},
    "sample_grad_below and the like": {"sample_grad_below": 2**-9},
    "cp_group is 2": {"cp_group": 2},
    "a batch of 2": {"cu_seqlens": torch.tensor([0, 2, 4])},
    "cu_seqlens is of type list": {**PACKED, "cu_seqlens": [0, 4, 8]},
    "cu_seqlens is [0, 4, 9]": {**PACKED, "cu_seqlens": torch.tensor([0, 4, 9])},
    "cu_seqlens is [1, 4, 8]": {**PACKED, "cu_seqlens": torch.tensor([1, 4, 8])},
    "cu_seqlens is [0, 9, 8]": {**PACKED, "cu_seqlens": torch.tensor([0, 9, 8])},
    "cu_seqlens is []": {**PACKED, "cu_seqlens": IDS[0, :0]},
    "cu_seqlens has 3 sequences": {**PACKED, "cu_seqlens": torch.tensor([0, 2, 4, 8])},
    "token_mask is on at [0, 3]": {**PACKED, "cu_seqlens": torch.tensor([0, 3, 8]), "token_mask": ONES},
    "seq_index is [0, 1, 1, 3]": {"seq_index": torch.tensor([0, 1, 1, 3])},
    "top_p is 1.5": {"generation": {"top_p": 1.5}},
    "temprature": {"generation": {"temprature": 0.7}},
    "guided_decoding": {"generation": {"guided_decoding": {"regex": "a+"}}},
    "(presence_penalty), which depends": {"generation": EDITS["presence"]},
    "logit_bias is ((12, 1.0),)": {"generation": {"logit_bias": {12: 1.0}}, "token_mask": ONES},
    "bad_words is ((12, 1),)": {"generation": {"bad_words": [[12, 1]]}, "token_mask": ONES},
    "allowed_token_ids is (11,)": {
        "generation": {"allowed_token_ids": [11]},
        "token_mask": ONES,
        "vocab_size": 11,
    },
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    arguments = {"logits": torch.zeros(2, 4, VOCAB), "input_ids": IDS, **BAD[message]}
    with pytest.raises(ValueError, match=re.escape(message)):
        v0(**arguments.pop("generation", FILTERS)).compute_logprobs(**arguments)


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 0},
        {"presence_penalty": math.nan},
        {"logit_bias": [(1, 1.0), (1, 2.0)]},
        {"allowed_token_ids": []},
        {"bad_words": [[]]},
        {"bad_words": ["word"]},
        {"min_tokens": -1},
        {"stop_token_ids": [], "min_tokens": 1},
    ],
    ids=str,
)
def test_bad_edits(fields):
    with pytest.raises(ValueError, match=f"^{next(iter(fields))} is"):
        validate(Edits(**fields), VOCAB)


def test_edits_are_values():
    edits = Edits(**EDITS["all"])
    assert {pickle.loads(pickle.dumps(edits))} == {edits}
    assert [name for name in EDITS if not Edits(**EDITS[name])] == ["none"]
    assert not Edits(stop_token_ids=[2], logit_bias={3: 0.0})


@pytest.mark.parametrize("edits", ["none", "repetition"])
def test_each_token_is_scored_against_its_own_set(edits):
    (logits, ids, mask), worker = batch(), v0(**FILTERS, **EDITS[edits])
    lists = [[abs(token) % VOCAB, 3 + place % 9] for place, token in enumerate(ids.flatten().tolist())]
    every = KeptSets.from_lists(lists)
    whole = v0(temperature=0.7, **EDITS[edits]).compute_logprobs
    for kept in (every, every[mask.bool()]):
        out = worker.compute_logprobs(logits, ids, token_mask=mask, kept=kept)
        assert out.in_support.all()
        for sequence, position in mask.nonzero().tolist()[::5]:
            others = torch.ones(VOCAB, dtype=torch.bool)
            others[lists[sequence * 16 + position]] = False
            expected = whole(logits.masked_fill(others, -math.inf), ids, token_mask=mask)
            torch.testing.assert_close(
                out.logprobs[sequence, position], expected.logprobs[sequence, position]
            )

    anchors = [worker.compute_logprobs(logits, ids, reference=True, kept=kept) for kept in (every, None)]
    assert torch.equal(anchors[0].logprobs, anchors[1].logprobs)


def test_sets_are_refused_for_the_engines_raw_logprobs():
    (logits, ids, _), kept = batch(), KeptSets.from_lists([[0, 1]] * 48)
    with pytest.raises(ValueError, match="processed_logprobs, or leave distribution out"):
        Worker(FILTERS).compute_logprobs(logits, ids, kept=kept, **REPORTED)
    assert Worker(FILTERS).compute_logprobs(logits, ids, kept=kept, distribution="drawn").num_kept.max() == 2
