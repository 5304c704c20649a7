"""`suggest`: the frames that are most worth labelling next."""

import csv
import io
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from rangeseg.common import files
from rangeseg.common.errors import UserError
from rangeseg.common.memory import LESS_IN_LABELLING, advising_on_memory
from rangeseg.common.sampling import spread
from rangeseg.common.streams import cores, in_threads, progress
from rangeseg.common.text import as_cell, counted, say, warn
from rangeseg.config.load import Config, Overrides, combined, load_config
from rangeseg.dataset.identity import KnownScans
from rangeseg.dataset.layouts import find_scans, loose_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.checkpoint.saved_model import open_model
from rangeseg.modules.inference.label_sources import ONLY_XYZ
from rangeseg.modules.inference.labeller import Labeller, mean_confidence
from rangeseg.modules.inference.loading import Running
from rangeseg.modules.tools.init.file_types import scan_keys
from rangeseg.modules.tools.suggest.choice import Candidate, Status, ranked
from rangeseg.modules.tools.suggest.views import View

RANKING = "ranking.csv"
MAX_CANDIDATES = 40_000
# Of each split of a model's own data, so many are read again.
MAX_LABELLED = 2000


def suggest(
    inputs: Sequence[Path],
    output: Path,
    count: int,
    *,
    model: Path | None,
    topic: str | None,
    every: int,
    running: Running,
    overwrite: bool,
) -> None:
    files.check_outputs(output / RANKING, overwrite=overwrite)
    saved = open_model(model, or_exported=True) if model else None
    refs = loose_scans(inputs, topic)[::every]
    if len(refs) > MAX_CANDIDATES:
        raise UserError(
            f"these are {len(refs):,} scans, and the limit is {MAX_CANDIDATES:,}. Add --every "
            f"{every * math.ceil(len(refs) / MAX_CANDIDATES)}."
        )
    overrides = running.overrides
    config = saved.configured(overrides) if saved else _plain_config(refs, overrides)
    reader = Reader(config)
    reader.preflight(refs, labelled=False)

    labelled: list[View] = []
    if saved is None:
        candidates = [Candidate(i, view) for i, view in enumerate(_views(refs, reader, "reading"))]
    else:
        with advising_on_memory(LESS_IN_LABELLING):
            loaded = running.load(saved, config, warn)
            loaded.need_confidence()
            labelled = _labelled_views(saved.configured())
            candidates = _judged(refs, reader, loaded)
    ranking = ranked(candidates, labelled, count)

    chosen = [refs[c.index] for c in ranking if c.status is Status.CHOSEN]
    names = _copy(chosen, output, overwrite)
    files.write(output / RANKING, _as_csv(ranking, refs, names))
    say(f"copied {len(chosen):,} of {counted(len(refs), 'scan')} into {output}; see {RANKING}")
    if len(chosen) < count:
        others = Counter(c.status.value for c in ranking if c.status is not Status.CHOSEN)
        reasons = "; ".join(f"{status}: {number:,}" for status, number in others.items())
        warn(f"fewer than {count} are worth labelling ({reasons or 'there are no more'})")


def _plain_config(refs: list[ScanRef], overrides: Overrides) -> Config:
    """One that reads the places of these scans' points, and asks nothing else of them."""
    config = load_config(None, "semantic-kitti", combined(ONLY_XYZ, overrides))
    found = scan_keys(max(spread(refs, 8), key=lambda ref: ref.size()), config.sensor)
    return config.changed({"dataset.sensor": found})


def _views(refs: list[ScanRef], reader: Reader, title: str) -> list[View]:
    views = in_threads(lambda ref: View.of(reader.scan(ref).xyz), refs, cores())
    return list(progress(views, len(refs), title))


def _labelled_views(config: Config) -> list[View]:
    """Of the model's own scans. An editor has rewritten their files, so only their points tell."""
    reader = Reader(config)
    try:
        splits = [reader.taken(find_scans(config.data, split)) for split in ("train", "valid")]
        refs = [ref for split in splits for ref in spread(split, MAX_LABELLED)]
        return _views(refs, reader, "reading the model's scans")
    except UserError as error:
        warn(f"the model's own scans cannot be read, so only exact copies are passed over: {error}")
        return []


def _judged(refs: list[ScanRef], reader: Reader, loaded: Labeller) -> list[Candidate]:
    trained = KnownScans(loaded.model.trained_on)
    scans = progress(loaded.label_all(refs, reader), len(refs), "labelling")
    candidates = []
    for index, (ref, scan, _, result) in enumerate(scans):
        status = Status.LABELLED if trained.has_copy_of(ref) else Status.NEXT
        candidates.append(Candidate(index, View.of(scan.xyz), 1 - mean_confidence(result), status))
    return candidates


def _copy(refs: list[ScanRef], output: Path, overwrite: bool) -> list[str]:
    """Gives their new names. Scans that share a name keep the folders that tell them apart."""
    own_names = [list(ref.as_files()) for ref in refs]
    uses = Counter(name.lower() for names in own_names for name in names)
    places = []
    for ref, names in zip(refs, own_names, strict=True):
        shared = any(uses[name.lower()] > 1 for name in names)
        folder = PurePosixPath(ref.id).parent if shared else PurePosixPath()
        places.append([str(folder / name) for name in names])
    files.check_outputs(*(output / name for own in places for name in own), overwrite=overwrite)
    for ref, own in zip(refs, places, strict=True):
        for name, content in zip(own, ref.as_files().values(), strict=True):
            files.write(output / name, content)
    return [own[0] for own in places]


def _as_csv(ranking: list[Candidate], refs: list[ScanRef], names: list[str]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["rank", "scan", "status", "file", "novelty", "uncertainty"])
    for rank, candidate in enumerate(ranking):
        figures = (candidate.novelty, candidate.uncertainty)
        writer.writerow(
            [
                rank + 1,
                as_cell(refs[candidate.index].id),
                candidate.status.value,
                as_cell(names[rank]) if rank < len(names) else "",
                *("" if value in (None, math.inf) else f"{value:.4f}" for value in figures),
            ]
        )
    return text.getvalue()
