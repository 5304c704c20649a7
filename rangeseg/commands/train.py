from argparse import Namespace
from pathlib import Path

import torch

from rangeseg.commands import demo
from rangeseg.common.errors import UserError
from rangeseg.common.launch import launch
from rangeseg.common.ranks import launched_as
from rangeseg.modules.training.api import train

# "Try again later" in sysexits.h, so that a script does not take a stopped run for a finished one.
STOPPED = 75


def run(flags: Namespace) -> int:
    if flags.demo:
        return 0 if demo.run(flags) else STOPPED
    if launched_as() is None:
        gpus = torch.cuda.device_count()
        count = flags.devices or max(gpus, 1)
        if 0 < gpus < count:
            raise UserError(f"--devices {count}: only {gpus} GPUs are visible.")
        if count > 1:
            return launch(flags.arguments, count)
    data, root = flags.data, flags.root
    if flags.data_cfg:
        data, root = flags.data_cfg, root or flags.data
    elif data and not root and Path(data, "sequences").is_dir():
        data, root = "semantic-kitti", data  # CENet's default for -dc
    result = train(
        flags.arch,
        data,
        root=root,
        logs=flags.log,
        name=flags.name,
        overrides=flags.set,
        pretrained=flags.pretrained,
        resume=flags.resume,
        network=flags.network,
    )
    return 0 if result.finished else STOPPED
