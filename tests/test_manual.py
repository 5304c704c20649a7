"""The manual is true: its key table, its example files, its links and its recipes."""

import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

from docs import make_keys
from rangeseg.config.arch import Arch
from rangeseg.config.data import ClassEntry, Data
from rangeseg.config.load import all_keys, load_config
from rangeseg.dataset.classes import ClassMap
from tests.helpers import CHECKOUT, TINY_IMAGE, history, stored

PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")])
SOURCE = ("rangeseg", "common", "config", "dataset", "modules", "examples")


def text_of(page):
    return (CHECKOUT / "docs" / page).read_text("utf-8")


def blocks(text):
    """(language, content) of each piece of code."""
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S)


def test_the_key_table_is_current():
    assert text_of("keys.md") == make_keys.page(), "run python -m docs.make_keys"


def test_the_key_table_has_every_key_with_its_real_default():
    own_keys = text_of("keys.md").partition("\n## CENet")[0]
    rows = dict(re.findall(r"^\| `(.+?)` \| (.+?) \|", own_keys, re.M))
    assert set(rows) == {*all_keys(Arch), *all_keys(Data), *all_keys(ClassEntry)}
    defaults = [f"{key}={rows[key].strip('`')}" for key in all_keys(Arch)]
    assert load_config("res", "nuscenes", defaults).arch == Arch()


def test_the_example_files_are_those_on_the_page_and_merge_as_they_say(tmp_path):
    files = [CHECKOUT / "examples" / name for name in ("arch.yaml", "data.yaml")]
    shown = [content for kind, content in blocks(text_of("configuration.md")) if kind == "yaml"]
    assert shown[:2] == [file.read_text("utf-8") for file in files]
    (tmp_path / "scribbles.yaml").write_text(shown[2])
    assert load_config("small", tmp_path / "scribbles.yaml").data.split.train_share == 0.01
    classes = ClassMap(load_config(*files).data)
    (tmp_path / "tables.yaml").write_text("split: {}\n" + shown[3])
    as_tables = load_config(None, tmp_path / "tables.yaml").data
    assert as_tables.class_of_id == load_config(*files).data.class_of_id
    assert ClassMap(as_tables).names == classes.names
    merged = classes.to_classes(np.array([50, 80]), "ids")
    assert [classes.names[index] for index in merged] == ["structure"] * 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text("utf-8")
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    for path in re.findall(
        r"`((?:modules|dataset|config|common|rangeseg|tests|benchmarks)/[\w/.]*)`", text
    ):
        assert (CHECKOUT / path).exists()


def apply_diff(text, diff):
    """An empty line parts the hunks."""
    for hunk in diff.rstrip("\n").split("\n\n"):
        lines = hunk.splitlines()
        old, new = ("".join(f"{x[1:]}\n" for x in lines if x[0] != sign) for sign in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


@pytest.fixture
def follow(streets, tmp_path):
    """Does in a copy of the checkout what a section of extending.md says, with a tiny network."""
    for folder in SOURCE:
        shutil.copytree(CHECKOUT / folder, tmp_path / folder, symlinks=True)
    shutil.copytree(streets.parent, tmp_path / "logs/demo-scans")
    intro, *sections = text_of("extending.md").split("\n## ")
    flags = re.fullmatch(r'FILES="(.*)"\n', blocks(intro)[0][1])[1]

    def run(title):
        """Make the section's edits, and then run all of its commands in one new process."""
        (section,) = (text for text in sections if text.startswith(title))
        commands = []
        for kind, content in blocks(section):
            if kind == "sh":
                commands += map(shlex.split, content.replace("$FILES", flags).splitlines())
                continue
            name, _, body = content.partition("\n")
            path = tmp_path / name.removeprefix("# ")
            path.write_text(apply_diff(path.read_text(), body) if kind == "diff" else body)
        assert {words[0] for words in commands} == {"rangeseg"}
        lines = [
            [*w[1:], "--set", *TINY_IMAGE, "train.epoch_steps=3"] if w[1] == "train" else w[1:]
            for w in commands
        ]
        script = f"from rangeseg.cli import main; raise SystemExit(any(map(main, {lines})))"
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
        return tmp_path / "logs"

    return run


@pytest.mark.slow
def test_the_recipe_for_a_network(follow):
    logs = follow("Add a network")
    assert stored(logs / "own-network")["state_dict"]["0.weight"].shape == (32, 14, 3, 3)
    assert (logs / "shallow/model.txt").read_text().startswith("Shallow(")


@pytest.mark.slow
def test_the_recipe_for_an_augmentation(follow, tmp_path):
    (record,) = stored(follow("Add an augmentation") / "own-augmentation")["user_code"]
    assert record["name"] == "add_cars" and len(list(tmp_path.glob("preview/*.png"))) == 2


def test_cenets_whole_recipe_has_its_three_stages():
    (command,) = (code for _, code in blocks(text_of("training.md")) if "restarts" in code)
    settings = shlex.split(command.replace("\\\n", "").splitlines()[0].partition("--set")[2])
    arch = load_config("res", "semantic-kitti", settings).arch
    widths = [arch.width_at(epoch) for epoch in range(arch.train.max_epochs)]
    assert widths == [512] * 100 + [1024] * 30 + [2048] * 30


@pytest.mark.slow
def test_the_recipe_for_a_loss(follow):
    logs = follow("Add a loss")
    assert "0.1 x hardest_quarter" in (logs / "own-loss/log.txt").read_text()
    (row,) = history(logs / "brier")
    assert row["train_loss"] == pytest.approx(row["train_loss_brier"] + row["train_loss_lovasz"])


@pytest.mark.slow
def test_the_recipe_for_a_channel(follow, tmp_path):
    sensor = stored(follow("Add a channel") / "channel")["config"]["arch"]["dataset"]["sensor"]
    distance, _, on_the_ground = sensor["img_means"]
    assert 0.8 * distance < on_the_ground < 1.2 * distance and (tmp_path / "channel.onnx").exists()


@pytest.mark.slow
def test_the_recipe_for_a_data_set(follow, streets, tmp_path):
    root = tmp_path / "my-drives"
    (root / "scans").mkdir(parents=True)
    for drive, sequence in (("town", "00"), ("park", "01")):
        source = streets.parent / "sequences" / sequence
        shutil.copytree(source / "labels", root / "truth" / drive)
        for scan in source.glob("velodyne/*"):
            shutil.copy(scan, root / "scans" / f"{drive}_{scan.name}")
    assert "10 to train, 7 to validate" in (follow("Add a data set") / "drives/log.txt").read_text()
    assert len(list(tmp_path.glob("drive-labels/park/*.label"))) == 7
