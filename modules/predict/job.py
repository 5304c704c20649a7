"""Labelling many scans into a destination. Reading, the network and writing overlap."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from rangeseg.common import files, outputs
from rangeseg.common.distributed.ranks import Ranks
from rangeseg.common.errors import refuse
from rangeseg.common.streams import in_threads, progress
from rangeseg.common.text import counted, say, warn
from rangeseg.dataset.layouts import LAYOUTS
from rangeseg.dataset.layouts.base import Layout
from rangeseg.dataset.poses.drive import Drive, write_pose_files
from rangeseg.dataset.record import inputs_of
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.inference.predictor import LabelledScan, Predictor
from rangeseg.modules.predict.bag_job import Message, message_maker, write_bag
from rangeseg.modules.predict.destination import Destination
from rangeseg.modules.predict.folder import PredictionFolder
from rangeseg.modules.predict.gallery import Gallery

T = TypeVar("T")


@dataclass
class Job:
    """One job of labelling scans into a destination, and what has come of it.

    All ranks call its methods. Each writes its own scans' files, and rank 0 all that they share.
    """

    destination: Destination
    predictor: Predictor
    refs: Sequence[ScanRef]
    drive: Drive | None = None
    labelled: Collection[ScanRef] = ()  # are wholly labelled, of which a folder gets no copy
    ranks: Ranks = field(default_factory=Ranks)
    failures: dict[ScanRef, str] = field(default_factory=dict)  # the scans that cannot be read
    kept: list[Path] = field(default_factory=list)  # changed files that stand in a new one's way

    def __post_init__(self) -> None:
        self._watched: set[ScanRef] = set()
        self._gallery = None
        if self.destination.html:
            self._gallery = Gallery(self.predictor, self.drive, self.labelled)

    def run(
        self,
        inputs: Sequence[Path],
        topic: str | None,
        layout: Layout = LAYOUTS["folder"],
        split: str | None = None,
        when_whole: Callable[[], None] | None = None,
    ) -> None:
        """Label the scans, which are those of `inputs` or else of `split`.

        `when_whole` runs, with the folder still locked, if none has failed.
        """
        output, ranks = self.destination.output, self.ranks
        refs = [ref for ref in self.refs if self.destination.is_bag or ref not in self.labelled]
        if self.destination.is_bag:
            self._write_bag()
        else:
            folder = PredictionFolder(self.destination, self.predictor, layout)
            # The lock is held until every rank has stopped writing, also after a failure.
            with files.locked(output) if ranks.is_main else nullcontext(), ranks.failing_together():
                given = inputs_of(inputs, topic, output)
                todo = ranks.on_main(lambda: folder.claim(refs, self.labelled, split, given))
                to_label = [ref for ref in refs if ref.prediction in todo]
                list(self._label(to_label, "labelling", partial(folder.write, rank=ranks.rank)))
                ranks.on_main(folder.close)
                self.kept = folder.kept
                if self.drive and ranks.is_main:
                    write_pose_files(output, self.drive.recordings)
                if when_whole and ranks.is_main and not (self.failures or self.kept):
                    when_whole()
        done = len(self._watched - self.failures.keys())
        earlier = sum(ref not in self.failures for ref in refs) - done - len(self.kept)
        if done or earlier or self.kept:
            on_earlier = f"; {earlier:,} were done already" if earlier else ""
            how = self.predictor.name
            say(f"labelled {counted(done, 'scan')} into {output} ({how}){on_earlier}")
        for path in self.kept:
            warn(f"{path} has been changed since it was predicted, so it is kept as it is")

    def _write_bag(self) -> None:
        """Label all scans into one bag, which rank 0 writes."""

        def messages() -> Iterator[Message]:
            yield from self._label(
                self.refs,
                "labelling",
                message_maker(self.refs, self.predictor, self.destination.instances),
            )
            if len(self.failures) == len(self.refs):  # an empty bag is not kept
                self._refuse_failed()

        if self.ranks.is_main:
            write_bag(self.destination.output, self.refs, messages(), self.predictor)
        else:
            list(messages())

    def _label(
        self, refs: Sequence[ScanRef], title: str, deliver: Callable[[LabelledScan], T]
    ) -> Iterator[T]:
        """Share the scans among the ranks, which label and `deliver` them.

        Rank 0 yields all results in order, shows the scans to the gallery, and gets the failures.
        """

        def delivered(result: LabelledScan) -> tuple[T, LabelledScan | None]:
            to_show = result._replace(probabilities=None) if self._gallery else None
            return deliver(result), to_show

        def label(share: Sequence[ScanRef]) -> Iterator[tuple[T, LabelledScan | None]]:
            return in_threads(delivered, self.predictor.label(share, self.failures))

        self._watched.update(refs)
        # Another rank's reference to a bag's cloud is not equal to this rank's.
        by_id = {ref.id: ref for ref in refs}
        for delivery, result in progress(self.ranks.share_out(label, refs), len(refs), title):
            if self._gallery and result:
                self._gallery.note(result._replace(ref=by_id[result.ref.id]))
            yield delivery
        failed = self.ranks.gather(self.failures.items)
        self.failures |= {by_id[ref.id]: cause for ref, cause in failed if ref.id in by_id}

    def look_at_the_rest(self) -> None:
        """Label the scans that this job has skipped, so that the page and figures cover them."""
        rest = [ref for ref in self.refs if ref not in self._watched]
        if not self._gallery:
            rest = [ref for ref in rest if ref not in self.labelled]
        list(self._label(rest, "looking", lambda _: None))

    def finish(self, notes: Sequence[str] = (), proposed: Sequence[int] = ()) -> None:
        """Write the page with `notes` and the `proposed` frames, and name the failed scans."""
        if self._gallery and (html := self.destination.html):
            self.look_at_the_rest()
            if self.ranks.is_main and self._watched - self.failures.keys():
                outputs.deliver(html, self._gallery.page(notes, proposed))
                say(f"wrote {html}")
        self._refuse_failed()

    def _refuse_failed(self) -> None:
        refuse([self.failures[ref] for ref in self.refs if ref in self.failures], most=10)
