import errno
import json
import os
import pathlib
import shutil

import numpy as np
import pytest
import torch

from rangeseg import Segmenter, UserError, evaluate, train
from rangeseg.common import device, files
from rangeseg.common.errors import RunError
from rangeseg.config.load import load_config
from rangeseg.dataset.sampling.samples import TrainingSamples
from rangeseg.modules.training.observers.console import Console
from rangeseg.modules.training.step import TrainStep
from rangeseg.modules.training.trainer import Trainer
from tests.helpers import (
    TINY,
    TINY_IMAGE,
    events,
    history,
    logged_steps,
    read_points,
    same_weights,
    signal_at,
    spoiling,
    stored,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def run(streets, tmp_path):
    def start(*settings, name="run", **options):
        overrides = [*(TINY_IMAGE if "network" in options else TINY), *settings]
        return train(
            "res", streets, logs=tmp_path, name=name, overrides=overrides, **options
        ).folder

    return start


@pytest.mark.parametrize("name", ["res", "hardnet", "fid"])
def test_each_network_trains_on_real_scans_with_cenets_flags(shared, cli, tmp_path, name):
    settings = [
        *TINY_IMAGE,
        "network.channels=4",
        "split.train=[0]",
        "train.max_epochs=2",
        "logging.draw_training=true",
    ]
    text = cli(
        "train",
        "-d",
        shared / "data/kitti-thin",
        "-ac",
        name,
        "-dc",
        "semantic-kitti",
        "-n",
        "x",
        "--set",
        *settings,
        "logging.save_epochs=2",
    )
    folder = tmp_path / "logs/x"
    first, second = history(folder)
    assert second["train_loss"] < first["train_loss"] and "fp32" in text
    assert "traffic-sign" in (folder / "log.txt").read_text()
    names = "arch.yaml data.yaml log.txt model.txt curves.png predictions train-predictions"
    names += " last.pt best.pt best_train.pt epoch_0002.pt"
    assert set(names.split()) <= set(os.listdir(folder))
    assert (
        load_config(folder / "arch.yaml", folder / "data.yaml").plain() == stored(folder)["config"]
    )
    board = events(folder)
    assert board.Scalars("valid/iou")[-1].value == pytest.approx(second["valid_iou"])
    assert {"valid/confusion", "valid/scan_0", "train/scan"} <= set(board.Tags()["images"])


def test_it_learns(trained):
    assert history(trained)[-1]["valid_iou"] > 0.35


def test_demo(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("rangeseg.modules.demo.SCANS", (2, 1))
    assert "simulated" in cli("train", "--demo", "-n", "d", "--set", *TINY)
    assert (tmp_path / "logs/d/predictions/epoch_0001_0.png").exists()


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])


@pytest.mark.parametrize(
    ("damage", "setting", "message"),
    [
        (
            lambda s: cut(s / "velodyne/000003.bin", 5),
            "name=x",
            "000003.bin has .* bytes.*truncated",
        ),
        (
            lambda s: cut(s / "labels/000003.label", 8),
            "name=x",
            "000003.label has .* labels, but its scan",
        ),
        (None, "learning_map={}", "learning_map"),
        (None, "split.valid=[4]", "names the sequences 04.*it has: 00, 01"),
        (None, "root=nowhere", "nowhere is not a folder"),
        (None, "train.freeze=[stem]", "matches no part.*conv1"),
        (None, "train.augment={objects: 1, paste_classes: [persn]}", "Did you mean 'person'"),
    ],
)
def test_bad_input_is_refused_before_a_run_folder_exists(
    own_streets, tmp_path, damage, setting, message
):
    if damage:
        damage(own_streets.parent / "sequences/00")
    with pytest.raises(UserError, match=message):
        train("res", own_streets, logs=tmp_path / "logs", overrides=[*TINY, setting])
    assert not (tmp_path / "logs").exists()


def test_an_unknown_id_found_by_a_worker_gives_one_line(own_streets, cli):
    label = own_streets.parent / "sequences/00/labels/000004.label"
    loss = spoiling(label)
    text = cli(
        "train",
        *loss,
        "-c",
        "res",
        "-d",
        own_streets,
        "--set",
        *TINY,
        "train.workers=1",
        "content={40: 1}",
        code=2,
    )
    assert text.splitlines()[-2].startswith(f"error: {label} holds the label ids [77]")
    (folder,) = own_streets.parent.parent.glob("logs/*")
    assert "ids [77]" in cli("train", "-c", "res", "-d", own_streets, "-n", "new", code=2)
    assert not folder.with_name("new").exists()  # a new run reads all labels before it starts
    resume = ["train", "--resume", folder, *loss, "--set"]
    cli(*resume, "learning_map.77=0")
    assert "cannot become" in cli(*resume, "learning_map.77=1", code=2)


def test_unknown_and_abbreviated_flags(cli):
    assert "Did you mean '--resume'" in cli("train", "--resum", "x", code=2)
    assert "give both" in cli("train", code=2)


def test_pretrained_heads_match_by_name_and_frozen_parts_stay(trained_res, streets, cli, tmp_path):
    swapped = ["learning_map={10: 6, 30: 5}", "learning_map_inv={5: 30, 6: 10}", "labels.80=mast"]
    frozen = "train.freeze=[conv1, layer*, semantic_output]"
    text = cli(
        "train",
        "-c",
        "res",
        "-d",
        streets,
        "-p",
        trained_res,
        "-n",
        "x",
        "--set",
        *TINY,
        "network.channels=8",
        "dataset.sensor.img_prop.width=32",
        "network.aux_heads=false",
        frozen,
        *swapped,
    )
    old, new = (
        stored(trained_res, "best.pt")["state_dict"],
        stored(tmp_path / "logs/x")["state_dict"],
    )
    head = "semantic_output.weight"
    assert torch.equal(new[head][[1, 5, 6]], old[head][[1, 6, 5]]) and not torch.equal(
        new[head][4], old[head][4]
    )
    assert all(torch.equal(new[k], old[k]) for k in new if k.startswith(("conv1.", "layer")))
    assert not torch.equal(new["conv2.conv.weight"], old["conv2.conv.weight"])
    assert "at random: mast" in text and "not used from that file: aux_head1" in text
    assert "less than half" in cli("train", "-c", "res", "-d", streets, "-p", trained_res, code=2)


@pytest.mark.parametrize(
    ("owner", "place", "call"), [(Trainer, "step", 7), (Console, "validating", 3)]
)
def test_every_option_resumes_exactly_from_a_moved_folder(
    run, tmp_path, monkeypatch, owner, place, call
):
    settings = [
        f"train.{s}"
        for s in [
            "crop=0.5",
            "sampler=balanced",
            "batch_size=3",
            "last_batch=pad",
            "accumulate=2",
            "max_epochs=3",
            "report_batch=1",
            "augment.polar_paste=0.5",
            "augment.laser_mix=0.5",
            "augment.jitter=0.02",
        ]
    ]
    settings += ["optimizer={name: adamw, schedule: one_cycle, ema: 0.9, clip_norm: 1}"]
    settings += ["train.widths={1: 32, 3: 64}", "post.interleave=2", "post.method=blend"]
    whole = run(*settings, name="whole")
    signal_at(monkeypatch, owner, place, call)
    broken = shutil.move(run(*settings), tmp_path / "moved")
    assert len(history(broken)) < 3
    assert train(resume=broken).finished
    assert same_weights(whole, broken) and history(whole) == history(broken)
    assert [row["width"] for row in history(broken)] == [32, 32, 64]


def test_a_users_network_with_dropout_resumes_exactly(run, monkeypatch):
    def noisy(inputs, classes):
        return torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Conv2d(inputs, classes, 1))

    whole = run(name="whole", network=noisy)
    signal_at(monkeypatch, Trainer, "step", 2)
    assert same_weights(whole, train(resume=run(network=noisy), network=noisy).folder)


def test_resume_names_what_cannot_change(own_streets, tmp_path):
    folder = train("res", own_streets, logs=tmp_path, overrides=TINY).folder
    with pytest.raises(UserError, match=r"train\.batch_size is 2.*cannot become 4"):
        train(resume=folder, overrides=["train.batch_size=4"])
    for scan in own_streets.parent.glob("sequences/00/velodyne/00000[0-5].bin"):
        scan.unlink()
    with pytest.raises(UserError, match=r"not those.*6 are missing"):
        train(resume=folder)


@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_a_damaged_checkpoint_falls_back_and_no_step_shows_twice(run, capsys, damage):
    folder = run("train.max_epochs=2", "logging.report_steps=1")
    before, content = history(folder), bytearray((folder / "last.pt").read_bytes())
    place = content.index(stored(folder)["state_dict"]["conv_2.bn.weight"].numpy().tobytes())
    content[place] ^= 1
    (folder / "last.pt").write_bytes(content[:1000] if damage == "truncated" else content)
    train(resume=folder)
    assert "Falling back to previous.pt" in capsys.readouterr().out
    assert history(folder) == before and (folder / "damaged.pt").exists()
    assert (
        logged_steps(folder)
        == [e.step for e in events(folder).Scalars("running/loss")]
        == list(range(1, 11))
    )


def test_a_full_disk_leaves_the_last_checkpoint_whole(run, monkeypatch):
    folder = run()
    before, plain = (folder / "last.pt").read_bytes(), pathlib.Path.write_bytes

    def full(path, content):
        if "last.pt" in path.name:
            plain(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return plain(path, content)

    monkeypatch.setattr(pathlib.Path, "write_bytes", full)
    with pytest.raises(RunError, match=r"last\.pt: No space left"):
        train(resume=folder, overrides=["train.max_epochs=2"])
    assert (folder / "last.pt").read_bytes() == before and not list(folder.glob(".*partial"))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_non_finite_step_is_skipped_whole(run, monkeypatch, optimizer):
    plain, bad = TrainingSamples.batch, {0}

    def poisoned(self, micro_batch):
        batch = plain(self, micro_batch)
        batch.images[[position in bad for position in micro_batch.positions]] *= np.nan
        return batch

    monkeypatch.setattr(TrainingSamples, "batch", poisoned)
    folder = run(f"optimizer.name={optimizer}")
    assert history(folder)[0]["skipped_steps"] == 1 and np.isfinite(
        history(folder)[0]["train_loss"]
    )
    assert all(tensor.isfinite().all() for tensor in stored(folder)["state_dict"].values())
    assert (
        "step 1: skipped for a non-finite loss or gradient; scans 00/"
        in (folder / "log.txt").read_text()
    )
    bad.update(range(10))
    with pytest.raises(RunError, match="3 steps in a row"):
        run("train.max_skipped=3", name="hopeless")


def test_running_out_of_memory_names_the_keys(run, monkeypatch):
    monkeypatch.setattr(TrainStep, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RunError, match=r"out of memory.*train\.accumulate"):
        run()


def test_two_jobs_cannot_write_into_one_run(run, monkeypatch):
    monkeypatch.setattr(files, "LOCK_WAIT_SECONDS", 0.1)
    folder = run()
    with files.locked(folder), pytest.raises(UserError, match="another job"):
        train(resume=folder)


def test_early_stopping(run):
    still = "optimizer.cosine={min_lr: 0, max_lr: 1e-30}"
    assert (
        len(
            history(
                run("train.max_epochs=9", "train.patience=2", still, "train.freeze=[conv*, layer*]")
            )
        )
        == 3
    )


def test_clipping_decay_and_the_moving_average_follow_their_formulas(run):
    still = [
        "optimizer.schedule=decay",
        "optimizer.decay={lr: 0.5, warmup_epochs: 0}",
        "optimizer.momentum=0",
        "train.batch_size=10",
    ]
    folder = run(
        *still,
        "optimizer.weight_decay=0.1",
        "optimizer.decay_norms=false",
        "optimizer.clip_norm=0.01",
        "optimizer.ema=0.9",
    )
    start, end = stored(folder, "previous.pt")["live_weights"], stored(folder)
    live = end["live_weights"]
    names = [key for key in start if key.endswith(("weight", "bias"))]
    moves = [live[k] - start[k] * (1 - 0.5 * 0.1 * (start[k].dim() > 1)) for k in names]
    assert torch.cat([move.flatten() for move in moves]).norm() == pytest.approx(
        0.5 * 0.01, rel=1e-3
    )
    for key in names:
        torch.testing.assert_close(end["state_dict"][key], 0.1 * start[key] + 0.9 * live[key])


@pytest.mark.parametrize(
    ("flags", "precision"),
    [({}, "fp32"), ({"avx512_f": True}, "fp32"), ({"avx512_bf16": True}, "bf16")],
)
def test_bf16_only_in_hardware(monkeypatch, flags, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags, raising=False)
    assert device.choose_compute("auto", "cpu").precision == precision


def test_apples_bf16_is_of_no_use_without_onednn(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"bf16": True}, raising=False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert device.choose_compute("auto", "cpu").precision == "fp32"


def test_bf16_trains(run):
    plain, half = (history(run(f"train.precision={p}", name=p))[0] for p in ("fp32", "bf16"))
    assert half["train_loss"] == pytest.approx(plain["train_loss"], rel=0.05)
    assert half["train_loss"] != plain["train_loss"]


def test_only_a_flag_imports_a_users_network(streets, cli, tmp_path):
    (tmp_path / "own_net.py").write_text(
        "import torch\ndef Net(i, c): return torch.nn.Conv2d(i, c, 1)\n"
    )
    cli(
        "train",
        "-c",
        "res",
        "-d",
        streets,
        "-n",
        "x",
        "--network",
        "own_net.py:Net",
        "--set",
        *TINY_IMAGE,
    )
    assert "--network" in cli("evaluate", "logs/x", code=2)
    cli("evaluate", "logs/x", "--network", "own_net.py:Net", "--json", "s.json")
    assert (
        json.loads((tmp_path / "s.json").read_text())["miou"]
        == history(tmp_path / "logs/x")[0]["valid_iou"]
    )
    points = read_points(streets.parent / "sequences/01/velodyne/000000.bin")
    assert len(Segmenter.load("logs/x", network="own_net:Net")(points)) == len(points)


def test_a_checkpoint_predicts_at_the_width_of_its_epoch(run, monkeypatch):
    signal_at(monkeypatch, Trainer, "step", 7)
    folder = run("train.max_epochs=2", "train.widths={1: 32, 2: 48}", "logging.save_epochs=1")
    between_epochs, in_the_second = (
        evaluate(folder / name) for name in ("epoch_0001.pt", "last.pt")
    )
    assert (between_epochs["width"], in_the_second["width"]) == (32, 48)
    assert between_epochs["miou"] == history(folder)[0]["valid_iou"]


def test_a_compiled_run_learns_the_same_and_stores_plain_keys(run, monkeypatch):
    graphs, compile_with = [], torch.compile

    def backend(graph, _inputs):
        """Traces as the real one does, without the minutes of generating C++."""
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda f, **k: compile_with(f, backend=backend, **k))
    plain, compiled = (run(f"train.compile={on}", name=str(on)) for on in (False, True))
    assert len(graphs) == 3  # the features, the network and the loss, each without a break
    torch.testing.assert_close(
        stored(compiled)["state_dict"], stored(plain)["state_dict"], atol=1e-3, rtol=1e-3
    )
