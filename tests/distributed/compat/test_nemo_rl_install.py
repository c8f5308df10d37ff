"""`install` switches scoring and the loss together, in whatever order and process they are loaded."""

import contextlib
import json
import math
import pickle
from importlib import import_module
from types import SimpleNamespace

import pytest
import tokenizers
import torch
from torch.distributed.device_mesh import DeviceMesh
from toy_nemo_rl import toy_nemo_rl

from nemo_logprobs import Sampling, reference
from nemo_logprobs.compat import nemo_rl

TIED, IDS = torch.tensor([2.0, 1, 1, 1]).repeat(1, 2, 1), torch.tensor([[0, 1]])
PARAMS = nemo_rl.TrainingSamplingParams(top_p=0.7)
LAST_STAGE, FIRST_STAGE = (
    SimpleNamespace(module=SimpleNamespace(post_process=last)) for last in (True, False)
)


def load(name):
    return import_module(f"nemo_rl.{name}")


def old_logprob():
    return load("models.automodel.train").LogprobsPostProcessor(PARAMS)._compute_local_logprobs(TIED, IDS)


def new_logprob():
    return load("algorithms.loss.utils").prepare(TIED, IDS, PARAMS)


def start_worker(model_name=None, policy=(), **generation):
    """Makes this process one."""
    nemo_rl.install()
    generation = {"backend": "vllm", "temperature": 1.0} | generation
    policy = dict(policy, generation=generation, model_name=model_name)
    builder = load("distributed.worker_groups").RayWorkerBuilder("a.B", policy, init_reference_model=True)
    pickle.loads(pickle.dumps(builder.kwargs))
    return nemo_rl.TrainingSamplingParams(generation.get("top_k"), generation.get("top_p", 1.0))


def every_path(logits, ids, params):
    """Scoring, the loss, Megatron's packed and pre-rolled ones, and the fused head, on [1, S, V] logits."""
    packed = load("distributed.model_utils").from_parallel_logits_to_logprobs_packed_sequences
    length, width = logits.shape[1:]
    layout = torch.tensor([0, length]), length, 0, width, None
    forward = load("models.megatron.train").forward_with_post_processing_fn
    return [
        load("models.automodel.train").LogprobsPostProcessor(params)._compute_local_logprobs(logits, ids),
        load("algorithms.loss.utils").prepare(logits, ids, params),
        packed(logits, ids, *layout, sampling_params=params),
        packed(logits, ids.roll(-1, 1), *layout, sampling_params=params, target_is_pre_rolled=True),
        forward((logits.transpose(0, 1), torch.eye(width), ids), LAST_STAGE, None, params, True)[0],
    ]


Q = [math.log(p) for p in (0.4, 0.3, 0.2, 0.1)]


@pytest.mark.parametrize(
    ("generation", "row", "token", "kept"),
    [
        ({"top_k": 2}, [3, 2, 1.99, 0], 2, [0, 1, 2]),  # rounding has put the token outside
        ({"top_k": 3, "top_p": 0.75}, Q, 0, [0, 1]),
        ({"top_k": 3, "top_p": 0.75, "backend": "sglang"}, Q, 0, [0, 1, 2]),
        ({"top_k": 2}, [2.0, 1, 1, 1, 0], 0, [0, 1]),  # the vLLM that is pinned cuts ties
        ({"top_k": 2, "backend": "sglang"}, [2.0, 1, 1, 1, 0], 0, [0, 1, 2, 3]),
        ({"top_k": 2, "bad_words": [[1]]}, Q, 0, [0, 2]),
        ({"bad_words": [[1]]}, Q, 0, [0, 2, 3]),
        ({"bad_words": [[1]], "backend": "sglang"}, Q, 0, [0, 1, 2, 3]),  # which is not sent them
    ],
)
def test_a_worker_scores_as_its_engine_draws(tmp_path, generation, row, token, kept):
    row = torch.tensor(row, requires_grad=True)
    expected = row[token] - row[kept].logsumexp(0)
    (gradient,) = torch.autograd.grad(expected, row)
    with toy_nemo_rl(tmp_path):
        for found in every_path(row.repeat(1, 2, 1), torch.tensor([[0, token]]), start_worker(**generation)):
            torch.testing.assert_close(found.squeeze(), expected)
            if len(row.unique()) == len(row):  # which of some equals survives is not specified
                torch.testing.assert_close(torch.autograd.grad(found, row, retain_graph=True)[0], gradient)


def test_bad_words_as_text_and_in_the_prompt(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2, "image": 3}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(tmp_path / "tokenizer.json"))
    ids, logits = torch.tensor([[0, 3, 1, 2, 1, 0]]), torch.tensor(Q).repeat(1, 6, 1)
    # The image is never sampled. The first "b c" began in the prompt; after the second "b", "c" is banned.
    expected = torch.tensor([[1, 0.3 / 0.9, 0.2 / 0.9, 0.3 / 0.9, 0.4 / 0.7]]).log()
    with toy_nemo_rl(tmp_path):
        params = start_worker(str(tmp_path), bad_words=["image", "b c"])
        for found in every_path(logits, ids, params) + every_path(logits, ids, None):
            torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("edit", "architecture", "kept"),
    [
        (("bad_words: list", "top_k: int"), "Gemma3ForConditionalGeneration", 1),  # 0.7.0
        (("", ""), "LlamaForCausalLM", 1),
        (("", ""), "Gemma3ForConditionalGeneration", 0.7),
    ],
)
def test_bad_words_count_only_if_vllm_gets_them_and_has_a_tokenizer(tmp_path, edit, architecture, kept):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    with toy_nemo_rl(tmp_path, edit):
        params = start_worker(str(tmp_path), bad_words=[[1]], vllm_cfg={"skip_tokenizer_init": True})
        found = load("algorithms.loss.utils").prepare(torch.tensor(Q).repeat(1, 2, 1), IDS * 0, params)
    assert found.exp().item() == pytest.approx(0.4 / kept)


SERVED = {"vllm_cfg": {"expose_http_server": True}}


@pytest.mark.parametrize(
    ("generation", "penalty", "min_p"),
    [
        (SERVED, 2, 0.3),
        (SERVED | {"vllm_kwargs": {"override_generation_config": {"repetition_penalty": 1}}}, 1, 0.3),
        (SERVED | {"vllm_kwargs": {"generation_config": "vllm"}}, 1, 0),
        ({}, 1, 0),
    ],
)
def test_the_http_server_takes_defaults_from_the_checkpoint(tmp_path, generation, penalty, min_p):
    defaults = {"repetition_penalty": 2, "min_p": 0.3, "top_k": 1, "temperature": 0.1}
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults))
    ids, logits = torch.tensor([[1, 0, 2]]), torch.tensor(Q).repeat(1, 3, 1)
    weights = logits[0, :2].exp() ** torch.tensor([[1, penalty, 1, 1], [penalty, penalty, 1, 1]])
    weights[weights < min_p * weights.amax(1, keepdim=True)] = 0
    expected = (weights / weights.sum(1, keepdim=True))[[0, 1], [0, 2]].log()[None]
    with toy_nemo_rl(tmp_path):
        params = start_worker(str(tmp_path), **generation)
        for found in every_path(logits, ids, params):
            torch.testing.assert_close(found, expected)

        # In a pack, another sequence's tokens don't count.
        packed = load("distributed.model_utils").from_parallel_logits_to_logprobs_packed_sequences
        rolled, layout = torch.tensor([[3, 3, 3, 0, 2, 1]]), (torch.tensor([0, 3, 6]), 3, 0, 4, None)
        found = packed(logits.repeat(1, 2, 1), rolled, *layout, target_is_pre_rolled=True)
        torch.testing.assert_close(found[1:], expected)
        processor = load("models.automodel.train").LogprobsPostProcessor(params)
        processor.enable_seq_packing, bounds = True, SimpleNamespace(cu_seqlens_q=layout[0].int())
        inputs = SimpleNamespace(input_ids=torch.tensor([[3, 3, 3, 1, 0, 2]]), flash_attn_kwargs=bounds)
        torch.testing.assert_close(processor(logits.repeat(1, 2, 1), inputs)[:, 3:], expected)


@pytest.mark.parametrize(
    ("release", "stored", "override", "refused"),
    [
        ("0.31.0", 1.5, None, True),
        ("0.31.0", 0, 1.5, True),
        ("0.31.0", 1.5, 0, False),
        ("0.25.1", 1, 1, False),
    ],
)
def test_a_presence_penalty_is_refused_if_the_server_applies_it(tmp_path, release, stored, override, refused):
    (tmp_path / "generation_config.json").write_text(json.dumps({"presence_penalty": stored}))
    flags = {} if override is None else {"override_generation_config": {"presence_penalty": override}}
    outcome = pytest.raises(ValueError, match="presence_penalty=0") if refused else contextlib.nullcontext()
    with toy_nemo_rl(tmp_path), outcome:
        (tmp_path / "pyproject.toml").write_text(f'vllm = ["vllm=={release}"]')
        start_worker(str(tmp_path), **SERVED, vllm_kwargs=flags)


def test_the_fused_loss_has_the_models_soft_cap(tmp_path):
    config = SimpleNamespace(final_logit_softcapping=0.5)
    model = SimpleNamespace(module=SimpleNamespace(post_process=True, config=config))
    with toy_nemo_rl(tmp_path):
        nemo_rl.install()
        forward = load("models.megatron.train").forward_with_post_processing_fn
        found, _ = forward((TIED.transpose(0, 1), torch.eye(4), IDS), model, None, None, True)
    torch.testing.assert_close(found[0, 0], ((TIED[0, 0] * 2).tanh() / 2).log_softmax(0)[1])


@pytest.mark.parametrize("loaded_before", [False, True])
def test_a_tie_at_tp_1_has_a_ratio_of_1(tmp_path, loaded_before):
    with toy_nemo_rl(tmp_path):
        if loaded_before:
            assert old_logprob() == 0 and new_logprob() is None
        nemo_rl.install()
        assert old_logprob() == new_logprob()
        assert new_logprob().item() == pytest.approx(-1.5514, abs=1e-4)


def score_in_the_v1_worker(group, folder):
    with toy_nemo_rl(folder):
        worker = load("models.policy.workers.dtensor_policy_worker").Actor()
        worker.sampling_params, worker.tp_mesh = PARAMS, DeviceMesh.from_group(group, "cpu")
        nemo_rl.install()
        method = type(worker)._apply_temperature_scaling
        nemo_rl.install()
        assert type(worker)._apply_temperature_scaling is method
        assert type(worker._apply_temperature_scaling(TIED)) is torch.Tensor  # as the loss gets them
        with torch.no_grad():
            assert worker.get_logprobs(TIED, IDS) == new_logprob()

        # NeMo Gym's server penalises each sequence's own earlier tokens, and not the others' in its pack.
        (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 2}))
        policy = {"dtensor_cfg": {"enabled": True}, "sequence_packing": {"enabled": True}}
        worker.sampling_params = start_worker(str(folder), policy, **SERVED)
        pack = load("models.policy.workers.dtensor_policy_worker").pack_sequences
        packed, _, _ = pack(torch.tensor([[0, 1], [3, 0]]), torch.tensor([2, 2]))
        with torch.no_grad():
            found = worker.get_logprobs(torch.tensor(Q).repeat(1, 4, 1), packed)
        assert found[0, [0, 2]].exp().tolist() == pytest.approx([0.3 / 0.76, 0.4 / 0.91])


@pytest.mark.sizes(1)
def test_the_v1_workers_inline_scoring(pool, size, tmp_path):
    pool.run(size, score_in_the_v1_worker, tmp_path)


def test_policy_workers_are_switched_by_their_arguments(tmp_path):
    with toy_nemo_rl(tmp_path):
        nemo_rl.install()
        builder = load("distributed.worker_groups").RayWorkerBuilder
        assert builder("a.Generator", {}, seed=1).kwargs == {"seed": 1}
        sent = pickle.dumps(builder("a.Policy", {"generation": None}, init_reference_model=True).kwargs)
    for _process in ("Ray's initializer", "the worker"):
        with toy_nemo_rl(tmp_path):
            assert old_logprob() == 0
            sent = pickle.dumps(pickle.loads(sent))
            assert old_logprob() == new_logprob()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("_compute_local_logprobs", "_score"), "_compute_local_logprobs cannot be loaded"),
        (("get_logprobs_from_vocab_parallel_logits(", "renamed("), "vocab_parallel_logits cannot be loaded"),
        (("logits.div_(", "logits.mul_("), "divides the logits by the temperature"),
        (("ids[:, 1:, None]", "ids[:, :-1, None]"), "gives each next token's logprob"),
    ],
)
def test_a_moved_seam_changes_nothing(tmp_path, edit, message):
    with toy_nemo_rl(tmp_path, edit):
        load("models.automodel.train"), load("algorithms.grpo")
        with pytest.raises(ImportError, match=f"(?s)7ea279a.*{message}"):
            nemo_rl.install()
        assert new_logprob() is None


def test_a_release_with_other_arguments_and_fewer_functions(tmp_path):
    with toy_nemo_rl(
        tmp_path, ("(input_ids, next_token_logits,", "(next_token_logits, input_ids, new=None,")
    ):
        utils = load("distributed.model_utils")
        del utils.vocab_parallel_log_softmax
        nemo_rl.install()
        assert utils.get_next_token_logprobs_from_logits(TIED, IDS, sampling_params=PARAMS) == old_logprob()
        with pytest.warns(UserWarning, match="does not know the argument new"):
            assert utils.get_next_token_logprobs_from_logits(TIED, IDS, new=1) is None  # as the toy's returns
        entropy = utils.ChunkedDistributedEntropy.apply(torch.zeros(1, 1, 2), None, None)
        assert entropy.item() == pytest.approx(-math.log(2))


@pytest.mark.parametrize(
    "line", ["pass  #", "assert need_top_k_or_top_p_filtering(0) or need_top_k_or_top_p_filtering("]
)
def test_grpo_is_left_alone_unless_it_has_just_the_fused_guard(tmp_path, line):
    """0.7.0 has no guard, and a second call might be for something else."""
    with toy_nemo_rl(tmp_path, ("assert not need_top_k_or_top_p_filtering(", line)):
        nemo_rl.install()
        assert load("algorithms.grpo").need_top_k_or_top_p_filtering(PARAMS)


def test_a_module_that_has_moved_cannot_be_imported_later(tmp_path):
    with toy_nemo_rl(tmp_path, ("_compute_local_logprobs", "_score")):
        nemo_rl.install()
        for _ in range(2):
            with pytest.raises(ImportError, match="_compute_local_logprobs"):
                load("models.automodel.train")


def test_without_nemo_rl():
    with pytest.raises(ImportError, match="No module named 'nemo_rl'") as error:
        nemo_rl.install()
    assert str(error.value).count("No module named") == 1


@pytest.mark.parametrize("banned", [[], [5]])
def test_the_fused_loss_is_tempered_and_filtered_but_not_its_kl_term(tmp_path, banned):
    generator, params = torch.Generator().manual_seed(0), nemo_rl.TrainingSamplingParams(None, 0.8, 0.7)
    hidden, weight = torch.randn(5, 2, 4, generator=generator), torch.randn(24, 4, generator=generator)
    logits = hidden.transpose(0, 1) @ weight.requires_grad_().T
    allowed = logits.index_fill(2, torch.tensor(banned).long(), -math.inf)
    ids, post = allowed.argmax(2).roll(1, 1), SimpleNamespace(loss_fn=SimpleNamespace())
    post.loss_fn.reference_policy_kl_penalty = 0.1
    sampling = Sampling(temperature=0.7, top_p=0.8)
    dense = reference.token_logprobs(allowed[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), sampling)
    with toy_nemo_rl(tmp_path):
        batch = hidden, weight, ids
        start_worker(temperature=0.7, top_p=0.8, bad_words=[[token] for token in banned])
        load("algorithms.grpo").setup_fused(params)
        assert load("algorithms.logits_sampling_utils").need_top_k_or_top_p_filtering(params)
        forward = load("models.megatron.train").forward_with_post_processing_fn
        torch.testing.assert_close(forward(batch, LAST_STAGE, post, params, False)[0], logits / 0.7)
        assert forward(batch, FIRST_STAGE, post, params, False)[0].equal(hidden)
        filtered, _ = forward(batch, LAST_STAGE, post, params, True)
        unfiltered = load("algorithms.loss.utils").prepare(filtered, ids, None)

    def with_gradient(logprobs):
        return logprobs.float().flatten(), torch.autograd.grad(logprobs.sum(), weight, retain_graph=True)

    torch.testing.assert_close(with_gradient(filtered), with_gradient(dense.logprobs))
    torch.testing.assert_close(with_gradient(unfiltered), with_gradient(dense.unfiltered_logprobs))


def test_a_workers_fused_loss_can_sample_its_gradient(tmp_path):
    torch.manual_seed(0)
    hidden, weight, ids = torch.randn(9, 2, 4), torch.randn(64, 4).requires_grad_(), torch.randint(64, (2, 9))
    policy, results = {"megatron_cfg": {"enabled": True, "use_fused_linear_logprobs": True}}, []
    for threshold in (None, 2**-7):
        with toy_nemo_rl(tmp_path):  # the driver
            nemo_rl.install(sample_grad_below=threshold)
            builder = load("distributed.worker_groups").RayWorkerBuilder
            sent = pickle.dumps(builder("a.B", policy, init_reference_model=True).kwargs)
        with toy_nemo_rl(tmp_path):  # the worker
            pickle.loads(sent)
            forward = load("models.megatron.train").forward_with_post_processing_fn
            logprobs, _ = forward((hidden, weight, ids), LAST_STAGE, None, None, True)
            results.append((logprobs, *torch.autograd.grad(logprobs.sum(), weight)))
    (exact, exact_grad), (sampled, sampled_grad) = results
    torch.testing.assert_close(sampled, exact)
    assert 1e-4 < (sampled_grad - exact_grad).norm() / exact_grad.norm() < 0.2

    with toy_nemo_rl(tmp_path):
        with pytest.raises(ValueError, match="sample_grad_below is 2"):
            nemo_rl.install(sample_grad_below=2)
        nemo_rl.install(sample_grad_below=2**-7)
        builder = load("distributed.worker_groups").RayWorkerBuilder
        builder("a.Teacher", {}, init_reference_model=False, init_optimizer=False)
        with pytest.raises(ValueError, match="use_fused_linear_logprobs"):
            builder("a.B", {}, init_reference_model=True)
