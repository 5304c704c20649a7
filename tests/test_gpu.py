"""What only a GPU can show. CI runs these tests on the stand-in device of tests/stand_in."""

import gc
import re
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist

from benchmarks.counts import count_step, count_validation
from benchmarks.kills import kill_tree
from rangeseg import Segmenter, evaluate, train
from rangeseg.common.device import choose_compute, map_tensors, to_device
from rangeseg.common.distributed import launch
from rangeseg.common.distributed.ranks import Ranks
from rangeseg.common.errors import RunError
from rangeseg.config.load import load_config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.sampling.batches import ScanBatch, network_inputs
from rangeseg.dataset.sampling.epoch_plan import MicroBatch
from rangeseg.dataset.sampling.samples import TrainingSamples
from rangeseg.modules.checkpoint.saved_model import open_checkpoint
from rangeseg.modules.inference.back_projection import nearest
from rangeseg.modules.inference.pipeline import PointPipeline
from rangeseg.modules.losses import TERMS, Criterion
from rangeseg.modules.networks import build_network, set_wrapping
from rangeseg.modules.networks.layers import ACTIVATIONS, upsample_and_join
from rangeseg.modules.networks.octree import octree
from rangeseg.modules.networks.unet import doubled
from rangeseg.modules.networks.voxel_layers import VoxelStages
from rangeseg.modules.optim.subnormals import flush_tiny
from rangeseg.modules.training import build
from rangeseg.modules.training.build import trial_trainer
from rangeseg.modules.training.devices import StepCost
from rangeseg.modules.training.observers import Observer
from rangeseg.modules.training.request import Request
from rangeseg.modules.training.validation import Validator, validation_reader
from tests.helpers import (
    TINY,
    cloud_of,
    command,
    history,
    kitti,
    kitti_classes,
    logged_steps,
    read_points,
    stored,
    wait_for,
)
from tests.stand_in.cuda_types import refused_types

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
counts_work = pytest.mark.skipif(
    "stand_in_device" not in sys.modules, reason="the stand-in GPU counts the work"
)
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(autouse=True)
def _measuring_briefly(monkeypatch):
    monkeypatch.setattr(build, "MEASURED_BATCHES", 8)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
def test_training_and_resuming(streets, tmp_path, precision):
    run = train(
        "res", streets, logs=tmp_path, overrides=[*TINY, f"train.precision={precision}"]
    ).folder
    rows = train(resume=run, overrides=["train.max_epochs=6"]).history
    assert rows[-1]["train_loss"] < rows[2]["train_loss"]
    assert precision != "fp16" or stored(run)["scaler"]["scale"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("preset", ["small", "large"])
def test_a_unet_learns_and_labels_as_the_cpu_does(streets, tmp_path, preset, precision):
    settings = [f"train.precision={precision}", "dataset.sensor.img_prop={width: 128, height: 16}"]
    settings += ["train={max_epochs: 1, epoch_steps: 60, batch_size: 2, workers: 1}"]
    settings += ["network={channels: 8, blocks: [1, 1, 1, 1]}"]
    result = train(preset, streets, logs=tmp_path, overrides=settings)
    assert result.history[-1]["valid_acc"] > 0.8
    points = read_points(streets.parent / "sequences/01/velodyne/000000.bin")
    cpu, gpu = (Segmenter.load(result.folder, device=d) for d in ("cpu", "cuda"))
    assert np.mean(cpu(points) == gpu(points)) > 0.99
    assert np.array_equal(gpu(torch.from_numpy(points).cuda()), gpu(points))

    devices = set()
    map_tensors(lambda tensor: devices.add(tensor.device.type), stored(result.folder))
    assert devices == {"cpu"}


@pytest.mark.slow
def test_a_run_is_timed_for_its_minutes(streets, tmp_path):
    settings = [s for s in TINY if "max_epochs" not in s and "precision" not in s]
    result = train("small", streets, logs=tmp_path, overrides=settings, minutes=0.4)
    assert result.finished and "for --minutes 0.4" in (result.folder / "log.txt").read_text()


@pytest.mark.slow
def test_the_scalers_own_skips_blame_no_scan_and_end_no_run(streets, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "GradScaler", partial(torch.GradScaler, init_scale=2.0**40))
    settings = [*TINY, "train.precision=fp16", "train.max_skipped=2"]
    result = train("res", streets, logs=tmp_path, overrides=settings)
    log = (result.folder / "log.txt").read_text()
    assert result.history[0]["skipped_steps"] == log.count("the loss scale lowered") == 5
    assert "non-finite" not in log

    monkeypatch.setattr(
        Criterion, "_terms_of", lambda _, head, __: head.sum() * torch.nan * head.new_ones(3)
    )
    with pytest.raises(RunError, match="2 steps in a row were not finite, the last on 00/"):
        train("res", streets, logs=tmp_path, name="unsound", overrides=settings)


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["train.sectors=1", "post.interleave=2", "dataset.sensor.up=[0.1, 0.2, 1]"],
        ["train.augment={shift: 1, rotate: 1, jitter: 0.02, beam_drop: 0.3, polar_paste: 1}"],
    ],
)
def test_the_gpu_builds_the_cpus_batch(streets, settings):
    config = load_config("large", streets, [*TINY, *settings]).with_statistics([0] * 14, [1] * 14)
    refs, micro_batch = find_scans(config.data, "train"), MicroBatch(0, (0, 1, 2), (4, 5, 6), 3, 1)
    samples = TrainingSamples(config, refs, torch.device("cuda"))
    loaded = samples.load(micro_batch)
    assert isinstance(loaded, ScanBatch)  # the worker has only read
    found, wanted = samples.finish(loaded), TrainingSamples(config, refs).load(micro_batch)
    # Another rounding may move a point across the border of its pixel.
    assert (found.targets.cpu() == wanted.targets).float().mean() > 0.995
    assert ((found.images.cpu() - wanted.images).abs() < 1e-2).float().mean() > 0.99


def trainer_of(preset, streets, *settings):
    """The preset's own depth and batch on small images, since launches do not depend on sizes."""
    small = ["network.channels=4", "dataset.sensor.img_prop={width: 128, height: 16}"]
    small += ["train.workers=1", "train.epoch_steps=3", "network.column_stride=4"]
    small += ["loss.pixels=256"] if preset != "res" else []
    return trial_trainer(Request(preset, streets, overrides=[*small, *settings], device="cuda:0"))[
        0
    ]


@pytest.mark.parametrize("preset", ["res", "small", "large"])
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_step_does_not_wait_for_the_gpu(streets, preset, precision):
    trainer = trainer_of(preset, streets, f"train.precision={precision}", "optimizer.ema=0.9")
    steps = trainer.remaining_steps()
    trainer.step(next(steps))
    loaded = next(steps)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step(loaded)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    trainer.scores.read_back(trainer.state)
    assert trainer.state.step == 2 and np.isfinite(trainer.state.loss_sum)


@counts_work
@pytest.mark.parametrize(("preset", "budget"), [("small", 1000), ("large", 932), ("res", 1000)])
def test_the_budget_of_launches(streets, preset, budget):
    trainer = trainer_of(preset, streets, "split.valid=[0, 1]", "allow_overlap=true")
    step, validation = count_step(trainer), count_validation(trainer)
    assert budget / 2 < step["launches"] <= budget, step["operators"]
    assert step["waits"] == step["pageable"] == 0
    assert validation["launches"] <= 120 * validation["scans"], validation["operators"]


def trainer_on_kitti(preset, shared, *settings):
    """The preset's own image on real scans, two in a step."""
    settings = ["split={train: [0], valid: [8]}", "train.epoch_steps=2", *settings]
    settings += ["train.batch_size=2", "train.workers=0"]
    request = Request(
        preset, "semantic-kitti", root=shared / "data/kitti", overrides=settings, device="cuda:0"
    )
    return trial_trainer(request)[0], request.given_config()


@counts_work
@pytest.mark.slow
def test_the_budget_of_bytes_and_of_looked_up_rows(shared):
    step = count_step(trainer_on_kitti("large", shared)[0])
    pixels = 2 * 64 * 2048
    assert 15_000 < step["traffic"] * 1e9 / pixels < 26_000
    assert 0 < step["rows"] / pixels < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["small", "large", "res", "hardnet", "fid"])
def test_the_memory_check_is_within_a_third_of_the_peak(shared, preset):
    gc.collect()
    before = torch.cuda.memory_allocated()
    narrower = [] if preset in ("small", "large") else ["network.channels=32"]
    trainer, config = trainer_on_kitti(preset, shared, *narrower)
    steps = trainer.remaining_steps()
    trainer.step(next(steps))
    torch.cuda.reset_peak_memory_stats()
    trainer.step(next(steps))
    peak = torch.cuda.max_memory_allocated() - before
    estimate = StepCost(config, 2, trainer.train_step.compute.precision).memory
    assert estimate == pytest.approx(peak, rel=1 / 3)


@counts_work
@pytest.mark.slow
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_cuda_has_a_kernel_for_each_type(streets, precision):
    from stand_in_device import recording

    for preset in ("small", "large", "res"):
        with recording() as launches:
            trainer = trainer_of(preset, streets, f"train.precision={precision}")
            trainer.step(next(trainer.remaining_steps()))
            trainer.validate()
        assert len(launches) > 1000 and not refused_types(launches)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("room", [(1,) * 6, (1, 1, 0.1, 0.1, 0.2, 0.2)])
def test_the_voxels_gradients_equal_the_cpus_also_with_too_little_room(activation, room):
    torch.manual_seed(0)
    xyz, occupied = torch.randn(3, 2, 400) * 5, (torch.rand(2, 400) > 0.2).float()
    stages = VoxelStages(4, (8, 8, 6, 8), (1, 1, 1, 1), (0, 1, 1), ACTIVATIONS[activation])
    pixels, weights, grads = torch.randn(800, 4), torch.randn(800, 8), []
    for name, parameter in stages.named_parameters():
        if name.endswith("gain"):
            parameter.data.uniform_(0.5, 1.5)
    for device in ("cpu", "cuda"):
        levels, _ = octree(xyz.to(device), occupied.to(device), room, across_finest=True)
        result = stages.to(device)(pixels.to(device), levels)
        parts = torch.autograd.grad(result, list(stages.parameters()), weights.to(device))
        grads.append([part.cpu() for part in parts])
    torch.testing.assert_close(*grads, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_trains_with_too_little_room_and_the_log_says_so(streets, activation):
    settings = [f"network.activation={activation}", "loss.pixels=0", "loss.terms.boundary=1"]
    settings += ["train.epoch_steps=1", "train.precision=fp32"]  # fp16 may skip its first step
    norms, notes = [], []
    for share in (1, 0.5):
        trainer = trainer_of("large", streets, *settings)
        network, observer = trainer.train_step.network, Observer()
        observer.note = lambda text, shown: notes.append((text, shown))
        trainer.observers.append(observer)
        network.room = (1,) * 6 if share == 1 else tuple(share * rows for rows in network.room)
        trainer.train_epoch()
        assert not trainer.state.skipped and len(notes) == (share < 1)
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in network.parameters()]).item())
    assert norms[1] < 3 * norms[0] < 1000
    assert re.fullmatch(r"step 1: no room for [\d,]+ of the latest [\d,]+ points", notes[0][0])
    assert notes[0][1]


@pytest.mark.parametrize("width", [656, 1312])
def test_a_rounded_division_moves_no_point_to_another_row(width):
    assert np.float32(width) * np.reciprocal(np.float32(width)) < 1
    config = kitti(f"dataset.sensor.img_prop={{width: {width}, height: 8}}")
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(30_000, 4, generator=generator) * torch.tensor([20, 20, 2, 0])
    labels = torch.randint(1, 20, (8, width), generator=generator)
    image, results = project(cloud_of(points, config.sensor), config.sensor), []
    for device in ("cpu", "cuda"):
        tensors = {name: value for name, value in vars(image).items() if torch.is_tensor(value)}
        there = replace(image, **to_device(tensors, torch.device(device)))
        point_labels = nearest(labels.to(device), there, 3, kitti_classes())
        results.append((there.narrowed(3)[0].pixel.cpu(), point_labels.cpu()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("settings", [[], ["post.interleave=2"], ["loss.terms.dice=1"]])
def test_validation_equals_the_cpus(trained, settings):
    model, results = open_checkpoint(trained), []
    config = model.configured(settings)
    for device in ("cpu", "cuda"):
        compute, network = choose_compute("fp32", device), build_network(config)
        network.load_state_dict(model.weights)
        criterion = Criterion(config.arch.loss, ClassMap(config.data), compute.device)
        read = validation_reader(config, compute, workers=1)
        validator = Validator(
            config, find_scans(config.data, "valid"), read, criterion, compute, Ranks()
        )
        results.append(validator(network.to(device), 64))
    cpu, gpu = results
    assert gpu.terms == pytest.approx(cpu.terms, rel=2e-3)
    assert abs(gpu.points.scored - cpu.points.scored).sum() < 0.005 * cpu.points.scored.sum()


def test_predict_and_evaluate_take_batches_and_give_the_cpus_labels(
    trained, cli, tmp_path, monkeypatch
):
    sizes, plain = [], PointPipeline.label
    monkeypatch.setattr(
        PointPipeline,
        "label",
        lambda *call: sizes.append(call[1].pixel.shape[:-1]) or plain(*call),
    )
    for device in ("cpu", "cuda"):
        cli("predict", trained, "-o", device, "--device", device, "--confidence")
    cpu, gpu = (evaluate(trained, device=device)["miou"] for device in ("cpu", "cuda"))
    assert sizes == ([()] * 7 + [(7,)]) * 2 and gpu == pytest.approx(cpu, abs=0.005)
    for pattern, read in (("*.label", partial(np.fromfile, dtype="<u4")), ("*.npy", np.load)):
        cpu, gpu = (
            np.concatenate(list(map(read, sorted((tmp_path / device).rglob(pattern)))))
            for device in ("cpu", "cuda")
        )
        assert np.isclose(cpu, gpu, atol=0.01).mean() > 0.995


def test_tiny_numbers_are_flushed_as_on_the_cpu():
    values = torch.tensor([1, -1e-14, 1e-16, -1e-39, 0, -3e38], device="cuda")
    flush_tiny([values])
    assert torch.equal(values.cpu(), torch.tensor([1, -1e-14, 0, 0, 0, -3e38]))


@pytest.mark.parametrize("term", TERMS)
def test_the_loss_equals_the_cpus(term):
    config = kitti(f"loss.terms={{{term}: 1}}")
    logits, targets = torch.randn(2, 20, 16, 64, requires_grad=True), torch.randint(12, (2, 16, 64))
    results = []
    for device in ("cpu", "cuda"):
        loss = Criterion(config.arch.loss, kitti_classes(), device)(
            [logits.to(device), logits.to(device)[..., ::2, ::2]], targets.to(device)
        ).total
        results.append((loss.cpu(), torch.autograd.grad(loss, logits)[0]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("method", ["knn", "nearest", "blend", "smooth"])
def test_labels_equal_the_cpus(trained, streets, method):
    points = read_points(streets.parent / "sequences/01/velodyne/000000.bin")
    cpu, gpu = (
        Segmenter.load(trained, device=d, overrides={"post.method": method})(points)
        for d in ("cpu", "cuda")
    )
    assert np.mean(cpu == gpu) > 0.995


@pytest.mark.parametrize("name", ["res", "hardnet", "fid"])
def test_wrapped_gradients_equal_the_cpus(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    config = kitti(
        *TINY, "network.blocks=[3,4,6,3]", f"network.name={name}", "network.activation=SiLU"
    )
    network, image, grads = build_network(config), torch.randn(2, 5, 32, 128), []
    set_wrapping(network, True)
    for device in ("cpu", "cuda"):
        loss = sum(head.square().mean() for head in network.to(device)(image.to(device)))
        parts = torch.autograd.grad(loss, list(network.parameters()))
        grads.append(torch.cat([part.flatten().cpu() for part in parts]))
    assert (grads[0] - grads[1]).norm() < 0.01 * grads[0].norm()


def test_upsampled_activations_have_16_bits():
    maps = [torch.randn(1, 8, size, size, device="cuda").half() for size in (16, 4)]
    with torch.autocast("cuda", torch.float16):
        assert upsample_and_join(maps).dtype == doubled(maps[1], maps[0]).dtype == torch.float16


@pytest.mark.slow
@needs_two_gpus
@pytest.mark.parametrize("batch", [3, 4])
def test_two_gpus_with_and_without_synchronised_norms(streets, tmp_path, batch):
    flags = ["-c", "res", "-d", streets, "-l", tmp_path, "-n", "run", "--devices", 2]
    subprocess.run(command(*flags, "--set", *TINY, f"train.batch_size={batch}"), check=True)
    assert ("SyncBatchNorm" in (tmp_path / "run/model.txt").read_text()) == (batch == 3)
    assert np.isfinite(history(tmp_path / "run")[0]["valid_loss"])


@pytest.mark.slow
@needs_two_gpus
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_large_on_two_gpus_is_stopped_resumes_and_predicts_on_a_cpu(streets, tmp_path, precision):
    run = tmp_path / "run"
    # Of 10 scans, the last batch leaves one GPU without any.
    settings = [f"train.precision={precision}", "train.batch_size=3", "train.workers=1"]
    settings += ["train.max_epochs=10", "train.validate_epochs=5", "logging.report_steps=1"]
    flags = ["-c", "large", "-d", streets, "-l", tmp_path, "-n", "run", "--resume", "auto"]
    line = command(*flags, "--devices", 2, "--set", *TINY, *settings)
    process = subprocess.Popen(line)
    try:
        wait_for(lambda: logged_steps(run) or process.poll() is not None)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 75
    finally:
        if process.poll() is None:
            kill_tree(process)
    assert 0 < stored(run)["state"]["step"] < 40

    subprocess.run(line, check=True)
    rows = history(run)
    assert (
        logged_steps(run) == list(range(1, 41)) and rows[-1]["train_loss"] < rows[3]["train_loss"]
    )
    best = max(row["valid_iou"] or 0 for row in rows)
    assert evaluate(run / "best.pt", device="cpu")["miou"] == pytest.approx(best, abs=0.02)


@pytest.mark.slow
@needs_two_gpus
def test_by_default_large_takes_two_gpus(cli, monkeypatch):
    launched = []
    monkeypatch.setattr(launch, "launch", lambda _, count: launched.append(count))
    cli("train", "-c", "large", "-d", "semantic-kitti")
    assert launched == [2]


@pytest.mark.slow
@needs_two_gpus
def test_ddp_splits_the_compiled_network_and_the_step_stays_the_same(streets, monkeypatch):
    """DDP cuts a graph at its buckets of gradients, the first of which holds 1 MB."""
    graphs, gradients = [], []
    backend = lambda graph, _: graphs.append(graph.code) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(
        "rangeseg.dataset.sampling.samples._compiled_inputs", lambda: network_inputs
    )
    monkeypatch.setattr(build, "Ranks", partial(Ranks, size=2))  # of which this one is the group
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.compiler.reset()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for compiles in (False, True):
            settings = ["network.channels=16", "train.precision=fp32", f"train.compile={compiles}"]
            trainer = trainer_of("large", streets, *settings)
            trainer.step(next(trainer.remaining_steps()))
            parameters = trainer.train_step.parameters
            gradients.append(torch.cat([weight.grad.flatten() for weight in parameters]))
    finally:
        dist.destroy_process_group()
    assert sum("conv2d" in code or "layer_norm" in code for code in graphs) > 1
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[0].norm()
