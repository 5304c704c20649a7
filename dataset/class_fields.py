"""Which field of a cloud holds its points' classes. Nothing here needs torch."""

from collections.abc import Collection, Mapping

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.config.data import NO_LABEL

LABEL_FIELDS = (
    *("label", "labels", "semantic", "semantic_label"),
    *("class", "segment", "classification"),
)
# In a file for an editor, this field keeps the labels as rangeseg wrote them.
PROPOSED = "proposed"


def has_editors_labels(names: Collection[str]) -> bool:
    """Whether these are the fields of a file for an editor, or those that Hitachi's editor saves.

    A `label` by itself need not be one: drivers and filters have such a field too.
    """
    return "label" in names and any(name in names for name in ("confidence", PROPOSED, "object"))


def is_blank(values: np.ndarray) -> bool:
    """Whether nobody has filled a field in. LAS's classification, for one, starts at 0."""
    return not ((values > 0) & (values != NO_LABEL)).any()


def is_as_proposed(fields: Mapping[str, np.ndarray]) -> bool:
    """Whether a file for an editor still has every label that rangeseg gave it."""
    return {"label", PROPOSED} <= fields.keys() and np.array_equal(
        fields["label"], fields[PROPOSED]
    )


def class_field(fields: Mapping[str, np.ndarray], stated: str | None, source: object) -> str | None:
    """Return the field that holds the classes, and refuse two that differ.

    `stated` is the data file's `label_field`. It decides, except where that would drop
    corrections: in a file for an editor, every field that is filled in is somebody's work.
    """
    stated = (stated or "").lower()
    names = [name for name in dict.fromkeys([stated, *LABEL_FIELDS]) if name in fields]
    filled = [name for name in names if fields[name].ndim == 1 and not is_blank(fields[name])]
    if stated in filled and (
        PROPOSED not in fields or (stated != "label" and is_as_proposed(fields))
    ):
        return stated
    for other in filled[1:]:
        if not np.array_equal(fields[other], fields[filled[0]], equal_nan=True):
            advice = "Set label_field to the one that does"
            if PROPOSED in fields:
                advice = "Put all corrections into 'label', and delete the other field"
            raise UserError(
                f"{source} has the fields '{filled[0]}' and '{other}', which differ, and either "
                f"could hold the class. {advice}."
            )
    return next(iter(filled or names), None)
