from argparse import Namespace

from rangeseg.modules.inference.evaluate import print_scores
from rangeseg.modules.inference.label_sources import Query
from rangeseg.modules.inference.loading import Running


def run(flags: Namespace) -> None:
    query = Query(
        source=flags.source,
        scans=flags.scans,
        data=flags.data,
        root=flags.root,
        split=flags.split,
        running=Running(flags.set, flags.network, flags.device, flags.runtime),
    )
    print_scores(query, flags.json, flags.html, flags.overwrite)
