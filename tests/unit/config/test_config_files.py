"""Config files: inheritance, interpolation, the ways that people save them, and the command."""

import subprocess
import sys

import pytest
from omegaconf import OmegaConf

from nemo_logprobs.cli import main
from nemo_logprobs.policy import load_sampling


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NRL_VLLM_USE_V1", raising=False)

    def write(name, text, encoding="utf-8"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return name

    return write


def drawn(file):
    sampling = load_sampling(file).drawn
    return sampling.temperature, sampling.top_k, sampling.top_p


def test_nemo_rls_inheritance(write):
    write("base.yaml", "t: 1\nunread: ${nope:1}\ngeneration:\n  temperature: ${t}\n  top_k: 5\n  top_p: 0.5")
    write("more/k.yaml", "Defaults: ../base.yaml\ngeneration: {top_k: 7}")
    write("more/p.yaml", "generation:\n  top_p: 0.8\n  top_k: ???")
    file = write("run.yaml", "defaults: [base.yaml, more/k.yaml, more/p.yaml]\nt: 0.6")
    assert drawn(file) == (0.6, 7, 0.8)
    assert load_sampling(file).origins["top_p"] == "generation.top_p in more/p.yaml:2"
    file = write("new.yaml", "defaults: run.yaml\ngeneration: {_override_: true, top_k: 3}")
    assert drawn(file) == (1.0, 3, None)


def test_rolls_inheritance(write):
    write("config/envs.yaml", "k: 7")
    own = "actor_infer: {generating_args: {top_k: '${k}'}}"
    assert drawn(write("runs/run.yaml", "defaults: [../config/envs@_here_]\n" + own)) == (0.95, 7, 0.7)


def test_hydras_inheritance(write):
    write("lib/size/small.yaml", "# @package _global_\nk: 5")
    write("lib/size/large.yaml", "# A comment.\n# @package _global_\nk: 50")
    write("lib/rollout/small.yaml", "temperature: 0.1")
    write("lib/rollout/large.yaml", "name: ???\ntemperature: 0.9\ntop_k: ${oc.select:k,1}\ntop_p: 1")
    write(
        "lib/trainer.yaml",
        "defaults:\n- size: small\n- rollout@actor_rollout_ref.rollout: ${size}\n- optional x: y\n- _self_",
    )
    own = "hydra: {searchpath: [file://lib]}\nactor_rollout_ref: {rollout: {top_p: 0.5}}\n"
    assert drawn(write("last.yaml", own + "defaults: [trainer, _self_, override size: large]")) == (
        0.9,
        50,
        0.5,
    )
    assert drawn(write("first.yaml", own + "defaults: [_self_, trainer, override size: large]")) == (
        0.9,
        50,
        None,
    )


@pytest.mark.parametrize(
    "expression",
    [
        *(
            "${a.b}",
            "${.near}",
            "${..a.b}",
            "${a[b]}",
            "${a.${name}}",
            "${alias.b}",
            "${a.list[1]}",
            "1${a.b}",
        ),
        *("${oc.select:a.b,9}", "${oc.select:a.c,9}", "${oc.env:K}", "${oc.decode:${oc.env:NOT_SET,8}}"),
    ],
)
def test_interpolation_gives_what_omegaconf_gives(expression, write, monkeypatch):
    monkeypatch.setenv("K", "6")
    text = "a: {b: 3, list: [1, 2]}\nalias: ${a}\nname: b\ngeneration:\n  near: 4\n  top_k: " + expression
    assert drawn(write("run.yaml", text))[1] == int(OmegaConf.create(text).generation.top_k)


def test_nemo_rls_arithmetic(write):
    text = "k: 4\ngeneration:\n  top_k: ${max:1,${add:1,${mul:${k},3}}}\n  top_p: ${div:1,${k}}"
    assert drawn(write("run.yaml", text)) == (1.0, 13, 0.25)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.yaml",
            "# café\r\n---\r\nGeneration:\r\n  Temperature: '0.7'\r\n  top_k: +20\r\n  top_p: 9e-1\r\n",
        ),
        ("a.yml", "x: &x {temperature: 0.7, top_k: 1}\ngeneration: {<<: *x, top_k: 20, top_p: .9}"),
        ("a.JSON", '{\r\n\t"temperature": "0.7", "top_k": 20.0, "top_p": 9e-1, "user": "é"}'),
        (
            "rl.TOML",
            "# café\r\n\r\n[Orchestrator.train.sampling]\r\ntemperature = '0.7'\r\n"
            "extra_body = { top_k = +20, top_p = 9e-1 }",
        ),
    ],
)
def test_files_as_people_save_them(name, text, encoding, write):
    assert drawn(write(name, text, encoding)) == (0.7, 20, 0.9)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: gone.yaml", r"defaults in run.yaml:1 names 'gone.yaml'"),
        ("defaults: other.yaml", r"cycle: run.yaml -> other.yaml -> run.yaml"),
        ("defaults: [[a]]", r"defaults in run.yaml:1 has the entry"),
        ("top_p: 0.9\ntop_p: 0.8", r"top_p in run.yaml:1 is given again"),
        ("a: 1\ntop_p: ${b}", r"top_p in run.yaml:2 cannot be resolved: there is no key 'b'"),
        ("a: ${top_p}\ntop_p: ${a}", r"top_p in run.yaml:2 cannot be resolved: it refers to itself"),
        ("top_p: ${oc.env:NOT_SET}", r"top_p in run.yaml:1 .* NOT_SET is not set"),
        ("top_p: ${a", r"top_p in run.yaml:1 cannot be resolved"),
        ("top_p: [0.9\na: 1", r"run.yaml:2 is not plain YAML"),
        ("generation:\n\ttop_p: 0.9", r"run.yaml:2 .* has a tab"),
        ("generation:\n  top_k: 5\n  \ttop_p: 0.9", r"run.yaml:3 .* has a tab"),
        ("generation: {}\nGeneration: {top_p: 0.5}", r"and Generation in run.yaml:2 are the same section"),
        ("policy:\n  generation: {}\n  generaton: {top_p: 0.5}", r"generaton in run.yaml:3 .* generation"),
        ("top_p: 1\n---\ntop_p: 0.5", r"run.yaml holds 2 YAML documents"),
        ("- top_p: 1", r"run.yaml holds a list"),
        ("top_p: \0", r"run.yaml is not YAML"),
        ("", r"run.yaml has no sampling settings"),
    ],
)
def test_bad_files(text, message, write):
    write("other.yaml", "defaults: run.yaml")
    with pytest.raises(ValueError, match=message):
        load_sampling(write("run.yaml", text))


def test_a_word_in_another_encoding_is_not_taken_for_another_word(write):
    with pytest.raises(ValueError, match=r"bad_words in run\.yaml:1 .* Save the file as UTF-8"):
        load_sampling(write("run.yaml", "bad_words: [café]", "cp1252"))


def test_bad_toml(write):
    with pytest.raises(ValueError, match=r"rl\.toml is not valid TOML: .*line 2"):
        load_sampling(write("rl.toml", "[train.sampling]\ntemperature = 0,7"))


@pytest.mark.filterwarnings("ignore:register_new_resolver")  # The only name that OmegaConf 2.3 has for it.
def test_yaml_never_runs_code(write, tmp_path):
    with pytest.raises(ValueError, match=r"run\.yaml:1 is not plain YAML"):
        load_sampling(write("run.yaml", "top_p: !!python/object/apply:os.mkdir [made]"))
    assert not (tmp_path / "made").exists()

    calls = []
    OmegaConf.register_new_resolver("hosts_own", lambda text: calls.append(text))
    try:
        with pytest.raises(ValueError, match="the resolver 'hosts_own'"):
            load_sampling(write("run.yaml", "top_p: ${hosts_own:1}"))
    finally:
        OmegaConf.clear_resolver("hosts_own")
    assert not calls


def test_the_command_prints_each_value_with_its_origin(write, capsys):
    write("base.yaml", "generation:\n  temperature: 0.001\n  bad_words: [cat]")
    assert main(["config", write("run.yaml", "defaults: base.yaml\ngeneration:\n  top_p: 0.9")]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "temperature 0.01 1.0 generation.temperature in base.yaml:2" in lines
    assert "top_p 0.9 off generation.top_p in run.yaml:3" in lines
    assert "bad_words ['cat'] off generation.bad_words in base.yaml:3" in lines
    assert sum(line.startswith("Note:") for line in lines) == 3

    assert main(["config", "run.yaml", "--engine-kind=v0", "--dtype=bfloat16"]) == 0
    assert "top_p 0.8984375 0.8984375" in " ".join(capsys.readouterr().out.split())


def test_a_files_text_cannot_steer_the_terminal(write, capsys):
    assert main(["config", write("run.yaml", 'top_p: 0.9\n"\\e[2J": 1')]) == 0
    assert main(["config", write("run.yaml", '"top_\\ep": 1')]) == 2
    out, error = capsys.readouterr()
    assert "\\x1b[2J" in out and "top_\\x1bp in run.yaml:1" in error
    assert "\x1b" not in out + error


@pytest.mark.slow
def test_the_command_imports_nothing_slow(write):
    slow = "{'transformers', 'numba', 'triton', 'torch._dynamo', 'huggingface_hub', 'omegaconf'}"
    code = f"import sys, nemo_logprobs.cli as c; sys.exit(c.main() or sorted({slow} & set(sys.modules)) or 0)"
    done = subprocess.run(
        [sys.executable, "-c", code, "config", write("a.yaml", "top_p: 0.9")], capture_output=True
    )
    assert done.returncode == 0, done.stderr
