"""Train a model."""

from argparse import Namespace
from pathlib import Path

from rangeseg.commands import COUNT, Parser, whole_number
from rangeseg.common.errors import UserError

# "Try again later" in sysexits.h, so that a script does not take a stopped run for a finished one.
STOPPED = 75
# These flags go into the request as they are, and the demo takes none of them.
NOT_FOR_DEMO = ("pretrained", "resume", "network", "loss", "augment", "minutes")


def declare(parser: Parser) -> None:
    parser.config_files(required=False)
    parser.flag(
        "-dc", "--data_cfg", metavar="DATA", help="as in CENet; -d is then the scans' folder"
    )
    parser.flag(
        "-l", "--log", default="logs", metavar="LOGS", help="folder of the runs (default: logs)"
    )
    parser.flag("-n", "--name", help="the run's name (default: date and time)")
    parser.flag(
        "-p",
        "--pretrained",
        metavar="WEIGHTS",
        help="start from these weights, `starter` or `none`",
    )
    parser.flag(
        "--resume", metavar="RUN", help="continue RUN; 'auto' continues LOGS/NAME if it exists"
    )
    parser.flag(
        "--devices",
        type=COUNT,
        metavar="N",
        help="GPUs to use (default: all that the batch can feed), or CPU ranks",
    )
    parser.flag(
        "--seeds",
        type=whole_number(0, 2**63 - 1),
        nargs="+",
        action="extend",
        metavar="SEED",
        help="one run for each, NAME-seed0 and so on",
    )
    parser.flag(
        "--minutes", type=float, metavar="N", help="choose the run's length so that it takes N"
    )
    parser.switch("--demo", "train on simulated streets; needs no data")
    parser.shared("--network", "--loss", "--augment", "--device")


def run(flags: Namespace) -> int:
    from rangeseg.common.distributed.launch import launch
    from rangeseg.dataset.layouts.kitti import sequences_in
    from rangeseg.modules.training.devices import ranks_to_start
    from rangeseg.modules.training.request import Request

    if flags.demo:
        return _run_demo(flags)
    data, root = flags.data, flags.root
    # In CENet's command, -d is the scans' folder and -dc the data file.
    if flags.data_cfg:
        data, root = flags.data_cfg, root or flags.data
    elif data and not root and Path(data).is_dir() and sequences_in(Path(data)):
        data, root = "semantic-kitti", data
    as_given = {name: getattr(flags, name) for name in ("name", "device", "began", *NOT_FOR_DEMO)}
    request = Request(flags.arch, data, root, flags.log, overrides=flags.set, **as_given)
    if (count := ranks_to_start(request, flags.devices)) > 1:
        return launch([*flags.arguments, "--devices", str(count)], count)
    from rangeseg.modules.training.run import train_runs  # which a launcher has no need of

    return 0 if train_runs(request, flags.seeds) else STOPPED


def _run_demo(flags: Namespace) -> int:
    from rangeseg.modules.demo import demo

    others = ("arch", "data", "data_cfg", "root", "seeds", *NOT_FOR_DEMO)
    if any(getattr(flags, name) for name in others) or (flags.devices or 1) > 1:
        raise UserError(
            "--demo brings its own data and network. It takes only -l, -n, --device and --set."
        )
    return 0 if demo(flags.log, flags.name, flags.set, flags.device) else STOPPED
