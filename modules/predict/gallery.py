"""`--html`: the whole drive from above, and the scans whose labels are least sure, as one page."""

from collections.abc import Collection, Sequence

import numpy as np

from rangeseg.dataset.classes import IGNORED_COLOUR
from rangeseg.dataset.poses.drive import Drive
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.drawing import views
from rangeseg.modules.drawing.pages import both_views, page
from rangeseg.modules.drive.overview import Overview
from rangeseg.modules.inference.predictor import LabelledScan, Predictor

MAX_DRAWN, MAX_LISTED = 24, 2000


class Gallery:
    """Collects each scan's mean confidence, and draws the least confident scans into a page."""

    def __init__(
        self, predictor: Predictor, drive: Drive | None, labelled: Collection[ScanRef]
    ) -> None:
        self.predictor, self.labelled, self.reader = predictor, labelled, Reader(predictor.config)
        self.overview = Overview(drive) if drive else None
        self.confidence: dict[str, float] = {}  # by the scan's id
        self.least_sure: list[LabelledScan] = []

    def note(self, result: LabelledScan) -> None:
        """Paint one scan into the drive's picture, and keep it if it is among the least sure."""
        ref, _, cloud, classes, confidence, *_ = result
        assert confidence is not None
        if self.overview:
            self.overview.paint(ref, cloud, self._colours(classes, confidence), confidence > 0)
        if ref not in self.labelled:
            # A model answers for every point in its image, so there a 0 is a point outside it.
            counted = confidence > 0 if self.predictor.weights else cloud.valid.numpy()
            self.confidence[ref.id] = float(confidence[counted].mean()) if counted.any() else 1.0
            ranked = sorted([*self.least_sure, result], key=lambda r: self.confidence[r.ref.id])
            self.least_sure = ranked[:MAX_DRAWN]

    def _colours(self, classes: np.ndarray, confidence: np.ndarray) -> np.ndarray:
        """Return the colours (N, 3) of classes (N,). A point without a label is grey."""
        colours = self.reader.classes.colours[classes]
        colours[confidence == 0] = IGNORED_COLOUR
        return colours

    def page(self, notes: Sequence[str], proposed: Sequence[int]) -> str:
        """Return the page's text, with the `notes`, and with the `proposed` frames marked."""
        scans = sorted(self.confidence.items(), key=lambda item: item[1])[:MAX_LISTED]
        classes = self.reader.classes
        return page(
            "gallery.html",
            source=self.predictor.source,
            notes=notes,
            count=len(self.confidence),
            drive=self.overview.summary(self.labelled, proposed) if self.overview else None,
            drawn=list(zip(scans, map(self._pictures, self.least_sure), strict=False)),
            others=scans[MAX_DRAWN:],
            legend=[(classes.names[i], bytes(classes.colours[i]).hex()) for i in classes.scored],
            scale=[bytes(colour).hex() for colour in views.doubt_colours(np.linspace(0, 1, 9))],
        )

    def _pictures(self, result: LabelledScan) -> dict[str, tuple[str, str]]:
        confidence = np.asarray(result.confidence)
        colourings = {
            "classes": self._colours(result.classes, confidence),
            "range and intensity": views.scene_colours(result.cloud),
            "confidence": views.doubt_colours(confidence),
        }
        return both_views(result.cloud, self.reader.sensor, colourings, size=512)
