"""`predict --html`: the scans that a model is least sure of, as one page."""

from collections.abc import Sequence

import numpy as np

from rangeseg.common.streams import progress
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.drawing import views
from rangeseg.modules.drawing.pages import both_views, page
from rangeseg.modules.inference.labeller import Labeller, PointLabels, mean_confidence

MAX_DRAWN, MAX_LISTED = 24, 2000


class Gallery:
    """Keeps one figure for each scan, and labels the few that it draws again."""

    def __init__(self, loaded: Labeller) -> None:
        self.loaded, self.reader = loaded, Reader(loaded.config)
        self.confidence: dict[str, float] = {}

    def note(self, ref: ScanRef, result: PointLabels) -> None:
        self.confidence[ref.prediction] = mean_confidence(result)

    def page(self, refs: Sequence[ScanRef]) -> str:
        earlier = [ref for ref in refs if ref.prediction not in self.confidence]
        for done in progress(self.loaded.label_all(earlier, self.reader), len(earlier), "ranking"):
            self.note(done.ref, done.labels)
        order = sorted(refs, key=lambda ref: self.confidence[ref.prediction])
        scans = [(ref.id, self.confidence[ref.prediction]) for ref in order[:MAX_LISTED]]

        classes = self.loaded.classes
        pictures = [self._pictures(ref) for ref in order[:MAX_DRAWN]]
        return page(
            "gallery.html",
            model=self.loaded.model.path,
            count=len(refs),
            drawn=list(zip(scans, pictures, strict=False)),
            others=scans[MAX_DRAWN:],
            legend=[(classes.names[i], bytes(classes.colours[i]).hex()) for i in classes.scored],
            scale=[bytes(colour).hex() for colour in views.doubt_colours(np.linspace(0, 1, 9))],
        )

    def _pictures(self, ref: ScanRef) -> dict[str, tuple[str, str]]:
        scan, cloud = self.reader.scan_and_cloud(ref, labelled=False)
        result = self.loaded.label(scan, cloud, ref.source)
        colourings = {
            "classes": self.loaded.classes.colours[result.classes.cpu().numpy()],
            "confidence": views.doubt_colours(result.confidence().cpu().numpy()),
        }
        return both_views(cloud, self.reader.sensor, colourings, size=512)
