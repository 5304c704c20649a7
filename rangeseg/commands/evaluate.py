from argparse import Namespace

from rangeseg.modules.predict.load_labeller import LabellerOptions
from rangeseg.modules.tools.evaluate import Query, print_scores


def run(flags: Namespace) -> None:
    query = Query(
        source=flags.source,
        scans=flags.scans,
        data=flags.data,
        root=flags.root,
        split=flags.split,
        running=LabellerOptions(flags.set, flags.network, flags.device, flags.runtime),
    )
    print_scores(query, flags.json, flags.html, flags.overwrite)
