"""`predict --html`: the scans that a model is least sure of, as one page."""

from collections.abc import Sequence

import numpy as np

from rangeseg.common.streams import progress
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.drawing import views
from rangeseg.modules.drawing.pages import both_views, page
from rangeseg.modules.inference.labeller import Labeller, mean_confidence
from rangeseg.modules.inference.pipeline import PointLabels

MAX_DRAWN, MAX_LISTED = 24, 2000


class Gallery:
    """Collects each scan's mean confidence, and draws the least confident scans into a page."""

    def __init__(self, labeller: Labeller) -> None:
        self.labeller, self.reader = labeller, Reader(labeller.config)
        self.confidence: dict[str, float] = {}

    def note(self, ref: ScanRef, result: PointLabels) -> None:
        self.confidence[ref.prediction] = mean_confidence(result)

    def page(self, refs: Sequence[ScanRef]) -> str:
        earlier = [ref for ref in refs if ref.prediction not in self.confidence]
        for done in progress(
            self.labeller.label_all(earlier, self.reader), len(earlier), "ranking"
        ):
            self.note(done.ref, done.labels)
        order = sorted(refs, key=lambda ref: self.confidence[ref.prediction])
        scans = [(ref.id, self.confidence[ref.prediction]) for ref in order[:MAX_LISTED]]

        classes = self.labeller.classes
        pictures = [self._pictures(ref) for ref in order[:MAX_DRAWN]]
        return page(
            "gallery.html",
            model=self.labeller.model.path,
            count=len(refs),
            drawn=list(zip(scans, pictures, strict=False)),
            others=scans[MAX_DRAWN:],
            legend=[(classes.names[i], bytes(classes.colours[i]).hex()) for i in classes.scored],
            scale=[bytes(colour).hex() for colour in views.doubt_colours(np.linspace(0, 1, 9))],
        )

    def _pictures(self, ref: ScanRef) -> dict[str, tuple[str, str]]:
        scan, cloud = self.reader.scan_and_cloud(ref, labelled=False)
        result = self.labeller.label(scan, cloud, ref.source)
        colourings = {
            "classes": self.labeller.classes.colours[result.classes.cpu().numpy()],
            "confidence": views.doubt_colours(result.confidence().cpu().numpy()),
        }
        return both_views(cloud, self.reader.sensor, colourings, size=512)
