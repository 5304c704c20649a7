"""An evaluation as one HTML page, with pictures of its worst scans."""

import numpy as np

from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.drawing import views
from rangeseg.modules.drawing.pages import both_views, page
from rangeseg.modules.inference.predictor import Predictor
from rangeseg.modules.scores.scoring import Evaluation


def _pictures(ref: ScanRef, predictor: Predictor, reader: Reader) -> dict[str, tuple[str, str]]:
    """Return a scan's range view and view from above, for its truth, prediction and errors."""
    (result,) = predictor.label([ref], None)
    classes = reader.classes
    truth, predicted = result.cloud.truth.numpy(), result.classes
    colourings = {
        "truth": classes.colours[truth],
        "prediction": classes.colours[predicted],
        "errors (red)": views.error_colours(predicted, truth, classes),
    }
    return both_views(result.cloud, reader.sensor, colourings, size=340)


def render(evaluation: Evaluation) -> str:
    """Return the text of the page."""
    predictor, reader = evaluation.predictor, Reader(evaluation.predictor.config)
    total, classes = evaluation.total, reader.classes
    return page(
        "report.html",
        evaluation=evaluation,
        total=total,
        colours=[bytes(classes.colours[index]).hex() for index in classes.scored],
        shares=total.scored / np.maximum(total.support, 1)[:, None],
        worst=[
            (ref.id, share, _pictures(ref, predictor, reader)) for share, ref in evaluation.worst
        ],
    )
