"""Changes that a later TRL might make: the harmless ones must pass, and the others raise."""

import importlib
import inspect
import sys
from unittest import mock

import pytest
import trl
from trl_runs import FILTERS, checkpoint, logged, rollout, train

from nemo_logprobs.compat.trl import GRPOTrainer, stock_head

STOCK = trl.kernels.ChunkedLogProbFunction


def add_an_argument(monkeypatch, effect):
    """TRL's fused head gains `novelty`, which its models set to 2. `effect` is what that does."""

    class Later:
        @staticmethod
        def forward(*args): ...

        @staticmethod
        def apply(*args):
            logprobs, *others = STOCK.apply(*args[:-1])
            return effect(logprobs, args[-1]), *others

    signature = inspect.signature(STOCK.forward)
    novelty = inspect.Parameter("novelty", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=1)
    Later.forward.__signature__ = signature.replace(parameters=[*signature.parameters.values(), novelty])
    monkeypatch.setattr(trl.trainer.utils, "_ChunkedLogProbFunction", Later)
    monkeypatch.setattr(stock_head, "_FUNCTION", Later)
    monkeypatch.setattr(stock_head, "_PARAMETERS", Later.forward.__signature__.parameters)
    monkeypatch.setattr(stock_head, "_harmless", set())
    bind = stock_head.arguments
    monkeypatch.setattr(stock_head, "arguments", lambda *args, **named: bind(*args, **{"novelty": 2} | named))


def test_a_new_argument_that_changes_no_logprob_is_accepted(model, tmp_path, monkeypatch):
    add_an_argument(monkeypatch, lambda logprobs, _: logprobs)
    ours = train(GRPOTrainer, model, tmp_path, max_steps=1, **FILTERS)
    assert logged(ours, "mismatch/max_abs_error")[0] < 1e-4 and stock_head._harmless == {"novelty"}


def test_a_new_argument_that_changes_them_is_named(model, tmp_path, monkeypatch):
    add_an_argument(monkeypatch, lambda logprobs, novelty: logprobs * novelty)
    with pytest.raises(ImportError, match="whatever its novelty"):
        train(GRPOTrainer, model, tmp_path, **FILTERS)


def test_a_head_that_computes_something_else_stops_the_import(monkeypatch):
    apply = STOCK.apply
    monkeypatch.setattr(STOCK, "apply", lambda *args: apply(*args)[1::-1])  # the entropy comes first
    monkeypatch.delitem(sys.modules, stock_head.__name__)
    with pytest.raises(ImportError, match=r"(?s)TRL 1\.16\.0 to.*the logprobs and the entropy"):
        importlib.import_module(stock_head.__name__)


def test_a_loss_that_copies_the_reference_before_it_scores_is_caught(model, tmp_path, monkeypatch):
    stock = trl.GRPOTrainer._compute_loss

    def later(self, model, inputs):
        return stock(self, model, inputs | {"ref_per_token_logps": inputs["ref_per_token_logps"].clone()})

    monkeypatch.setattr(trl.GRPOTrainer, "_compute_loss", later)
    with pytest.raises(ImportError, match="reads the reference's logprobs after it scores"):
        train(GRPOTrainer, model, tmp_path, **FILTERS)


def test_a_head_padded_beyond_its_vocabulary(tmp_path):
    """TRL 1.21 gave its head a `vocab_size`. Such a model's own forward has no logits for the rest."""
    model = checkpoint(tmp_path / "model", unpadded_vocab_size=40)

    def unpadded(prompts, trainer):
        with mock.patch.dict(trainer.generation_kwargs, suppress_tokens=list(range(40, 48))):
            return rollout(prompts, trainer)

    settings = {"rollout_func": unpadded, "max_steps": 1}
    ours, stock = (train(cls, model, tmp_path, **settings) for cls in (GRPOTrainer, trl.GRPOTrainer))
    assert logged(ours, "entropy") == pytest.approx(logged(stock, "entropy"), abs=1e-5)
    assert logged(ours, "mismatch/max_abs_error")[0] < 1e-4
