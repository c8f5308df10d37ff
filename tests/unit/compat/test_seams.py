"""An adapter changes all of its host's seams, or none."""

import importlib
import sys

import pytest

from nemo_logprobs.compat.seams import Host, arguments, original

HOST = Host("Toy", "1.2")
FILES = {
    "__init__": "",
    "utils": "def score(logits, ids, chunk=None): return 1\nclass Loss:\n  def run(self, data): return 2",
    "early": "from .utils import score as renamed",
    "late": "from .utils import score",
}


@pytest.fixture
def toy(tmp_path, monkeypatch):
    (tmp_path / "toy_host").mkdir()
    for name, text in FILES.items():
        (tmp_path / "toy_host" / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("toy_host.early")
    yield sys.modules["toy_host"]
    for name in [name for name in sys.modules if name.startswith("toy_host")]:
        del sys.modules[name]


def plus_ten(function):
    return lambda *arguments: function(*arguments) + 10


@pytest.mark.parametrize("names", [None, "logits, ids, chunk", "logits, ...", "..., chunk, logits"])
def test_a_seam_that_fits_still_fits_once_replaced(toy, names):
    HOST.check({"toy_host.utils:score": names})
    HOST.replace({"toy_host.utils:score": plus_ten})
    HOST.check({"toy_host.utils:score": names})
    assert original("toy_host.utils:score")(0, 0) == 1


@pytest.mark.parametrize("names", ["logits, ids", "ids, logits, chunk", "ids, ...", "..., group"])
def test_every_moved_seam_is_named(toy, names):
    with pytest.raises(ImportError, match=r"(?s)Toy 1\.2.*takes \(logits, ids, chunk\).*Loss\.gone.*absent"):
        HOST.check({"toy_host.utils:score": names, "toy_host.utils:Loss.gone": None, "toy_host.absent:f": ""})


def test_every_binding_is_replaced_once(toy):
    for _ in range(2):
        HOST.replace({"toy_host.utils:score": plus_ten, "toy_host.utils:Loss.run": plus_ten})
    late = importlib.import_module("toy_host.late")
    assert [score(0, 0) for score in (toy.utils.score, toy.early.renamed, late.score)] == [11, 11, 11]
    assert toy.utils.Loss().run(0) == 12


@pytest.mark.parametrize("bad", [{"toy_host.utils:gone": plus_ten}, {"toy_host.utils:Loss": lambda _: 1 / 0}])
def test_a_failure_changes_nothing(toy, bad):
    with pytest.raises((ImportError, ZeroDivisionError)):
        HOST.replace({"toy_host.utils:score": plus_ten} | bad)
    assert toy.utils.score(0, 0) == toy.early.renamed(0, 0) == 1


def test_a_probe_reports_a_wrong_result_or_an_error(toy):
    HOST.probe("it scores 1", lambda: toy.utils.score(0, 0) == 1)
    with pytest.raises(ImportError, match=r"(?s)Toy 1\.2.*Expected that it scores 2"):
        HOST.probe("it scores 2", lambda: toy.utils.score(0, 0) == 2)
    with pytest.raises(ImportError, match="it needs no ids, but trying it raised TypeError"):
        HOST.probe("it needs no ids", lambda: toy.utils.score(0) == 1)


def test_arguments_are_named_however_they_were_passed(toy):
    call = arguments(toy.utils.score, 5, ids=6)
    call.arguments["logits"] += 1
    assert (call.args, call.kwargs) == ((6, 6, None), {})
