from argparse import Namespace
from pathlib import Path

from rangeseg.common.distributed.launch import launch
from rangeseg.common.errors import UserError
from rangeseg.common.files import expand
from rangeseg.dataset.layouts.kitti import sequences_in
from rangeseg.modules.tools.demo import demo
from rangeseg.modules.training.api import train_once
from rangeseg.modules.training.devices import ranks_to_start
from rangeseg.modules.training.request import Request
from rangeseg.modules.training.seeds import train_seeds

# "Try again later" in sysexits.h, so that a script does not take a stopped run for a finished one.
STOPPED = 75
NOT_FOR_THE_DEMO = (
    "arch",
    "data",
    "data_cfg",
    "root",
    "resume",
    "pretrained",
    "network",
    "loss",
    "seeds",
    "minutes",
)


def run(flags: Namespace) -> int:
    if flags.demo:
        return _run_demo(flags)
    request = _request(flags)
    if (count := ranks_to_start(request, flags.devices)) > 1:
        return launch([*flags.arguments, "--devices", str(count)], count)
    finished = train_seeds(request, flags.seeds) if flags.seeds else train_once(request).finished
    return 0 if finished else STOPPED


def _request(flags: Namespace) -> Request:
    data, root = flags.data, flags.root
    # In CENet's command, -d is the scans' folder and -dc the data file.
    if flags.data_cfg:
        data, root = flags.data_cfg, root or flags.data
    elif data and not root and Path(data).is_dir() and sequences_in(Path(data)):
        data, root = "semantic-kitti", data
    return Request(
        arch=flags.arch,
        data=data,
        root=expand(root) if root else None,
        logs=flags.log,
        name=flags.name,
        overrides=flags.set,
        pretrained=flags.pretrained,
        resume=flags.resume,
        network=flags.network,
        loss=flags.loss,
        device=flags.device,
        minutes=flags.minutes,
        began=flags.began,
    )


def _run_demo(flags: Namespace) -> int:
    if any(getattr(flags, name) for name in NOT_FOR_THE_DEMO) or (flags.devices or 1) > 1:
        raise UserError(
            "--demo brings its own data and network. It takes only -l, -n, --device and --set."
        )
    return 0 if demo(flags.log, flags.name, flags.set, flags.device) else STOPPED
