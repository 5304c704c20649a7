from argparse import Namespace

from rangeseg.common.errors import UserError
from rangeseg.modules.configure import configure
from rangeseg.modules.predict.load_labeller import LabellerOptions
from rangeseg.modules.tools.bench_labelling import latency
from rangeseg.modules.tools.bench_training import bench
from rangeseg.modules.user_code import load_user_code


def run(flags: Namespace) -> None:
    if flags.model:
        if flags.arch or flags.data or flags.loss:
            raise UserError("a model carries its configuration. Leave out -c, -d and --loss.")
        running = LabellerOptions(flags.set, flags.network, flags.device, flags.runtime)
        latency(flags.model, flags.inputs, flags.root, flags.topic, running, flags.steps or 100)
        return
    if not (flags.arch and flags.data) or flags.runtime or flags.topic:
        raise UserError("give -c and -d to time training, or a model to time its labelling.")
    custom = flags.network is not None
    config = configure(flags.arch, flags.data, flags.set, flags.root, custom_network=custom)
    bench(config, load_user_code(flags.network, flags.loss), flags.device, flags.steps or 5)
