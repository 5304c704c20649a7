"""`--loss` and `--network`: what is trained, logged and recorded, and what is never imported."""

import hashlib
import importlib
import json
import sys

import pytest
import torch

from rangeseg import Segmenter, UserError, train
from rangeseg.modules.user_code import UserCode, load_user_code
from tests.helpers import TINY, TINY_IMAGE, events, history, same_weights

pytestmark = pytest.mark.slow

LOSSES = """
import torch
import torch.nn.functional as F

def entropy(logits, targets, probabilities):
    return -(probabilities * logits.log_softmax(1)).sum(1).mean()

def dice(logits, targets):
    return logits.square().mean()

class Weighted(torch.nn.Module):
    def forward(self, logits, targets, class_weights):
        return F.cross_entropy(logits, targets, class_weights)

def unreduced(logits, targets):
    return F.cross_entropy(logits, targets, reduction="none")

def detached(logits, targets):
    return (logits.argmax(1) != targets).float().mean()

def three(logits, targets, alpha):
    return logits.sum()

def buggy(logits, targets):
    return logits @ targets
"""
NETWORK = "import torch\ndef Net(channels, classes): return torch.nn.Conv2d(channels, classes, 1)\n"


@pytest.fixture
def start(streets, cli, tmp_path):
    (tmp_path / "own_terms.py").write_text(LOSSES)
    (tmp_path / "own_model.py").write_text(NETWORK)

    def run(*flags, name="run", code=0):
        tiny = TINY_IMAGE if "--network" in flags else TINY
        return cli(
            "train", "-c", "res", "-d", streets, "-n", name, "--set", *tiny, *flags, code=code
        )

    return run


def test_each_term_is_logged_under_its_name(start, tmp_path):
    start("loss.terms={focal: 2, lovasz: 0.5}", "--loss", "own_terms.py:entropy")
    text = (tmp_path / "logs/run/log.txt").read_text()
    assert "loss: 2 x focal + 0.5 x lovasz + 1 x entropy" in text
    (row,), board = history(tmp_path / "logs/run"), events(tmp_path / "logs/run")
    weights = {"focal": 2, "lovasz": 0.5, "entropy": 1}
    for split in ("train", "valid"):
        terms = {name: row[f"{split}_loss_{name}"] for name in weights}
        assert row[f"{split}_loss"] == pytest.approx(sum(weights[n] * terms[n] for n in weights))
        for name, value in terms.items():
            assert board.Scalars(f"{split}/loss_{name}")[-1].value == pytest.approx(value)
    assert "train_loss_boundary" not in row and board.Scalars("running/loss_entropy")


def test_a_users_term_trains_as_the_built_in_one_of_its_formula(start, tmp_path):
    start("loss.terms={cross_entropy: 3}", name="built-in")
    start("loss.terms={weighted: 3}", "--loss", "own_terms.py:Weighted", name="own")
    (one,), (other,) = (history(tmp_path / "logs" / name) for name in ("built-in", "own"))
    assert one["valid_loss"] == pytest.approx(other["valid_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("own_terms.py", "write FILE.py:NAME"),
        ("none.py:entropy", "there is no file none.py"),
        ("own_terms.py:entrpy", "has no function or class 'entrpy'"),
        ("own_terms.py:unreduced", "one value; got shape"),
        ("own_terms.py:detached", "no gradient"),
        ("own_terms.py:three", "a term takes (logits, targets)"),
        ("own_terms.py:buggy", "own_terms.py, line 25"),
    ],
)
def test_a_bad_term_is_refused_before_the_run_has_a_folder(start, tmp_path, argument, message):
    (line,) = start("--loss", argument, code=2).splitlines()
    assert message in line and not (tmp_path / "logs").exists()


def test_the_run_records_its_code_and_never_imports_it(start, cli, tmp_path):
    own = ["--network", "own_model.py:Net", "--loss", "own_terms.py:dice"]
    start(*own)
    run = tmp_path / "logs/run"
    network, loss = json.loads((run / "user_code.json").read_text())
    assert (network["argument"], loss["argument"]) == (own[1], own[3])
    assert loss["sha256"] == hashlib.sha256(LOSSES.encode()).hexdigest()
    assert [(run / r["copy"]).read_text() for r in (network, loss)] == [NETWORK, LOSSES]

    for copy in run.glob("user_code/*"):
        copy.write_text("raise SystemExit('imported')")
    # This term has the name of a built-in one, which must not take its place.
    assert "Pass --loss own_terms.py:dice" in cli("train", "--resume", run, *own[:2], code=2)
    assert "Pass --network" in cli("train", "--resume", run, *own[2:], code=2)
    more = ["--loss", "own_terms.py:entropy"]
    assert "began without --loss entropy" in cli("train", "--resume", run, *own, *more, code=2)
    assert "warning" not in cli("evaluate", run, *own[:2])
    assert "warning" not in cli("train", "--resume", run, *own, "--set", "train.max_epochs=2")


def test_an_edited_file_is_used_recorded_and_warned_of(start, cli, tmp_path):
    own = ["--network", "own_model.py:Net"]
    start(*own)
    (tmp_path / "own_model.py").write_text(NETWORK.replace("1)", "1, padding=1)"))
    assert "not (2, 7, 16, 64)" in cli(
        "bench", "-c", "logs/run/arch.yaml", "-d", "logs/run/data.yaml", *own, code=2
    )
    (tmp_path / "own_model.py").write_text(NETWORK + "# a comment\n")
    with pytest.warns(UserWarning, match="not the code that trained"):
        Segmenter.load("logs/run", network=own[1])
    text = cli("train", "--resume", "logs/run", *own, "--set", "train.max_epochs=2")
    assert "not the code that the run has used so far" in text
    records = json.loads((tmp_path / "logs/run/user_code.json").read_text())
    assert [record["from_step"] for record in records] == [0, 5]
    assert len(list(tmp_path.glob("logs/run/user_code/*.py"))) == 2


def test_python_passes_the_functions_themselves(streets, tmp_path):
    def squares(logits, targets):
        return logits.square().mean()

    options = {"logs": tmp_path, "loss": [squares, torch.nn.CrossEntropyLoss(ignore_index=0)]}
    whole = train("res", streets, name="a", overrides=[*TINY, "train.max_epochs=2"], **options)
    assert {"train_loss_squares", "train_loss_CrossEntropyLoss"} <= whole.history[0].keys()
    half = train("res", streets, name="b", overrides=TINY, **options).folder
    with pytest.raises(UserError, match=r"FILE\.py:squares"):
        train(resume=half)
    train(resume=half, overrides=["train.max_epochs=2"], **options)
    assert same_weights(whole.folder, half)


def test_the_module_of_a_passed_function_is_never_unloaded(tmp_path, monkeypatch):
    (tmp_path / "of_the_script.py").write_text(LOSSES)
    (tmp_path / "of_a_flag.py").write_text(LOSSES)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("of_the_script")
    for loss in (module.dice, f"{tmp_path}/of_a_flag.py:dice", module.entropy):
        load_user_code({"--loss": loss})[0].record(0)
    assert sys.modules.pop("of_the_script", None) is module and "of_a_flag" not in sys.modules


def test_files_of_one_name_stay_apart(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # restores the path afterwards
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "twin_part.py").write_text(f"NAME = {name!r}")
        (tmp_path / name / "twin.py").write_text(
            f"from twin_part import NAME\ndef Net(): return NAME, {name!r}"
        )
    found = [
        UserCode.load("--network", f"{tmp_path / name}/twin.py:Net").target() for name in "aba"
    ]
    assert found == [("a", "a"), ("b", "b"), ("a", "a")]


PROJECT = {
    "models/net.py": "from ..parts import value\nfrom .near import N\nNet = lambda: value() + N",
    "models/near.py": "N = 1",
    "parts.py": "def value():\n    from . import late\n    return late.LATE",
    "late.py": "LATE = 10",
    "unused.py": "raise SystemExit",
}


@pytest.mark.parametrize("with_init", [False, True])
@pytest.mark.parametrize(
    ("package", "argument"),
    [
        ("pkg", "pkg/models/net.py:Net"),
        ("pkg", "pkg.models.net:Net"),
        ("json", "json/models/net.py:Net"),
    ],
)
def test_a_project_loads_as_it_is_now_with_all_its_modules(
    tmp_path, monkeypatch, package, argument, with_init
):
    monkeypatch.syspath_prepend(tmp_path / "nothing")  # restores the path afterwards
    monkeypatch.chdir(tmp_path)
    inits = dict.fromkeys(["__init__.py", "models/__init__.py"] * with_init, "")
    for name, text in (PROJECT | inits).items():
        (tmp_path / package / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / package / name).write_text(text)
    first = UserCode.load("--network", argument)
    assert first.target() == 11
    record = first.record(0)
    loaded = {name.rpartition(".")[2] for name in record.modules} - {package, "models"}
    assert loaded == {"parts", "near", "late"}
    assert UserCode.load("--network", argument).target is first.target

    (tmp_path / package / "late.py").write_text("LATE = 20")  # as long, and in the same second
    second = UserCode.load("--network", argument)
    assert second.target() == 21 and str(second.record(0)) != str(record)
    assert [name.rpartition(".")[2] for name in second.edits_since(record)] == ["late"]


def test_an_earlier_experiment_of_the_process_is_no_part_of_a_run(start, tmp_path):
    start("--network", "own_model.py:Net", name="a")
    start("--loss", "own_terms.py:entropy", name="b")
    start("--network", "own_model.py:Net", name="c")
    listings = [(tmp_path / "logs" / name / "user_code.json").read_text() for name in "ac"]
    assert listings[0] == listings[1] and "own_terms" not in listings[0]


def test_keys_of_a_whole_file_that_the_network_does_not_read_part_no_runs(start, cli, tmp_path):
    start(name="built-in")
    files = ["-c", "logs/built-in/arch.yaml", "-d", "logs/built-in/data.yaml"]
    cli("train", *files, "--network", "own_model.py:Net", "-n", "a", "--set", "train.seed=1")
    start("--network", "own_model.py:Net", name="b")
    cli("compare", "logs/a", "logs/b", "--json", "table.json")
    (group,) = json.loads((tmp_path / "table.json").read_text())["groups"]
    assert group["seeds"] == [0, 1]
