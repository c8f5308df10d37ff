"""`install` switches scoring and the loss together, in whatever order and process they are loaded."""

import pickle
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from toy_nemo_rl import toy_nemo_rl

from nemo_logprobs import Sampling, reference
from nemo_logprobs.compat import nemo_rl

TIED, IDS = torch.tensor([2.0, 1, 1, 1]).repeat(1, 2, 1), torch.tensor([[0, 1]])
PARAMS = nemo_rl.TrainingSamplingParams(top_p=0.7)


def load(name):
    return import_module(f"nemo_rl.{name}")


def old_logprob():
    return load("models.automodel.train").LogprobsPostProcessor(PARAMS)._compute_local_logprobs(TIED, IDS)


def new_logprob():
    return load("algorithms.loss.utils").prepare(TIED, IDS, PARAMS)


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


@pytest.mark.sizes(1)
def test_the_v1_workers_inline_scoring(pool, size, tmp_path):
    pool.run(size, score_in_the_v1_worker, tmp_path)


def test_policy_workers_are_switched_by_their_arguments(tmp_path):
    with toy_nemo_rl(tmp_path):
        nemo_rl.install()
        builder = load("distributed.worker_groups").RayWorkerBuilder
        assert builder("a.Generator", {}, seed=1).kwargs == {"seed": 1}
        sent = pickle.dumps(builder("a.Policy", {}, init_reference_model=True).kwargs)
    for _process in ("Ray's initializer", "the worker"):
        with toy_nemo_rl(tmp_path):
            assert old_logprob() == 0
            sent = pickle.dumps(pickle.loads(sent))
            assert old_logprob() == new_logprob()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("_compute_local_logprobs", "_score"), "_compute_local_logprobs cannot be loaded"),
        (("k, tp_group", "k, largest, tp_group"), r"distributed_vocab_topk takes \(.*largest"),
        (("assert not", "assert need_top_k_or_top_p_filtering(1) or"), "to guard the fused loss"),
    ],
)
def test_a_moved_seam_changes_nothing(tmp_path, edit, message):
    with toy_nemo_rl(tmp_path, edit):
        load("models.automodel.train"), load("algorithms.grpo")
        with pytest.raises(ImportError, match=f"(?s)7ea279a.*{message}"):
            nemo_rl.install()
        assert new_logprob() is None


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


def test_the_fused_loss_is_tempered_and_filtered_but_not_its_kl_term(tmp_path):
    generator, params = torch.Generator().manual_seed(0), nemo_rl.TrainingSamplingParams(None, 0.8, 0.7)
    hidden, weight = torch.randn(5, 2, 4, generator=generator), torch.randn(24, 4, generator=generator)
    logits = hidden.transpose(0, 1) @ weight.requires_grad_().T
    ids, post = logits.argmax(2).roll(1, 1), SimpleNamespace(loss_fn=SimpleNamespace())
    post.loss_fn.reference_policy_kl_penalty = 0.1
    sampling = Sampling(temperature=0.7, top_p=0.8)
    dense = reference.token_logprobs(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), sampling)
    with toy_nemo_rl(tmp_path):
        nemo_rl.install()
        load("algorithms.grpo").setup_fused(params)
        assert load("algorithms.logits_sampling_utils").need_top_k_or_top_p_filtering(params)
        forward = load("models.megatron.train").forward_with_post_processing_fn
        torch.testing.assert_close(forward((hidden, weight, ids), post, params, False)[0], logits / 0.7)
        filtered, _ = forward((hidden, weight, ids), post, params, True)
        unfiltered = load("algorithms.loss.utils").prepare(filtered, ids, None)

    def with_gradient(logprobs):
        return logprobs.float().flatten(), torch.autograd.grad(logprobs.sum(), weight, retain_graph=True)

    torch.testing.assert_close(with_gradient(filtered), with_gradient(dense.logprobs))
    torch.testing.assert_close(with_gradient(unfiltered), with_gradient(dense.unfiltered_logprobs))
