"""The data file: where the scans are, their classes and their splits."""

import re
from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_serializer, model_validator
from typing_extensions import Self

from rangeseg.common.errors import did_you_mean
from rangeseg.config.schema import Affects, Name, NonNegative, Positive, Section, Tree

# A .label file keeps the class in 16 bits, and 65535 stands for "no label" there.
NO_LABEL = 65535
RawId = Annotated[int, Field(ge=0, lt=NO_LABEL)]
MAX_CLASSES = 1024
ClassIndex = Annotated[int, Field(ge=0, lt=MAX_CLASSES)]
Byte = Annotated[int, Field(ge=0, le=255)]
LabelType = Literal[
    "uint32", "uint8", "int8", "uint16", "int16", "int32", "int64", "float32", "float64", "text"
]
SPLITS = ("train", "valid", "test")
ROOTS = ("root", "label_root", "train_label_root")
# An entry of a split that ends in one of these may be a list of scans.
LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv")
# No benchmark has these layouts, so no benchmark's score applies to them.
PLAIN_LAYOUTS = ("folder", "pointcept", "bag")
# The servers of these benchmarks refuse a prediction that holds an ignored class.
LAYOUTS_WITHOUT_IGNORED_CLASS = ("nuscenes",)
# What the keys of `Data.class_settings` affect, unless that is the labels.
CLASS_EFFECTS = {
    "classes.colors": Affects.NOTHING,
    **dict.fromkeys(("classes.names", "classes.ids", "classes.weights"), Affects.TRAINING),
}


def _as_share(value: Any) -> Any:
    return float(value.strip("% ")) / 100 if str(value).endswith("%") else value


class Split(Section):
    """Which scans serve which purpose. The layout decides what the entries name: sequences, list
    files (`rellis`), scenes or table folders (`nuscenes`), bags (`bag`), or folders, files and
    ranges such as `first.pcd .. last.pcd` (`folder`). In every layout, an entry may also be a text
    file that names one scan on each line."""

    train: list[str] = Field(default_factory=list)
    """The scans to train on."""
    valid: list[str] = Field(default_factory=list)
    """The scans to score on. If there are none, nothing is scored."""
    assisted: list[str] = Field(default_factory=list)
    """Folders and bags that `label`, `propagate` or `predict` has written, relative to `root`.
    Their scans are trained on too, unless they are near a validation scan, and are never scored.
    Beside them, `train` may be empty."""
    gap: Annotated[NonNegative, Affects.NOTHING] = 0
    """The metres that new and assisted scans keep from validation scans. With 0, it is 30 m, or a
    fifth of the drives' extent if that is less."""
    test: Annotated[list[str], Affects.NOTHING] = Field(default_factory=list)
    """Further scans to predict, which need no labels."""
    train_share: Annotated[float, Field(gt=0, le=1), BeforeValidator(_as_share)] = 1
    """`train` is cut down to this share of its scans, evenly spaced. Write `0.01` or `1%`."""


def _as_rgb(value: Any) -> Any:
    """Return the three values of a colour, which may be written as "#ff8000" or as "1, 2, 3"."""
    if value is None:
        raise ValueError('has no value. A colour such as "#ff8000" needs its quotes.')
    if not isinstance(value, str):
        return value
    if found := re.fullmatch(r"#?([0-9a-f]{6})", value.strip(), re.I):
        return tuple(bytes.fromhex(found[1]))
    if value.count(",") != 2:
        raise ValueError(f'should be [red, green, blue] or as in "#ff8000"; got {value[:60]!r}.')
    return value.split(",")


class ClassEntry(Section):
    """One entry of `classes`."""

    name: Annotated[str, Field(min_length=1)]
    """The name in scores and pictures. Classes of two models or data sets are matched by it."""
    ids: list[RawId]
    """The ids that mean this class in the label files. Predictions give the first of them."""
    color: Annotated[tuple[Byte, Byte, Byte] | None, BeforeValidator(_as_rgb)] = None
    """The colour, as `[red, green, blue]` or as in `"#ff8000"`. Without it, rangeseg picks one."""
    ignore: bool = False
    """Whether the class is left out of the loss and the score, and is never predicted."""
    weight: Positive = 1
    """A factor on the class's weight in the loss, which otherwise follows from its share."""
    aliases: list[str] = Field(default_factory=list)
    """Further names, by which the classes of another model or data set are matched with it."""

    ground: bool | None = None
    """Whether a robot may take the class for free ground. Without it, `train` finds that from the
    labels, and otherwise a name such as road or grass decides."""
    size: tuple[NonNegative, NonNegative] | None = None
    """The usual length and width of the class's objects in metres, or zeros if it has no objects.
    Without it, a name such as car or person decides."""

    @model_validator(mode="after")
    def _has_an_id(self) -> Self:
        if not (self.ids or self.ignore):
            raise ValueError("ids is empty. Only an ignored class can do without an id.")
        return self

    def found_ground(self, ground: bool | None) -> Self:
        """Return the entry with that value of `ground`, unless it has its own."""
        return self.model_copy(update={"ground": ground}) if self.ground is None else self

    @model_serializer
    def plain(self) -> Tree:
        """Return the entry as it is written into a file."""
        color = {"color": list(self.color)} if self.color else {}
        entry = {"name": self.name, "ids": list(self.ids), **color, "ignore": self.ignore}
        entry |= {"weight": self.weight} if self.weight != 1 else {}
        entry |= {} if self.ground is None else {"ground": self.ground}
        entry |= {} if self.size is None else {"size": list(self.size)}
        return entry | ({"aliases": list(self.aliases)} if self.aliases else {})


class Data(Section):
    """The data file. An id is a value in the label files, and a class an output of the network."""

    name: Annotated[str, Affects.NOTHING] = "data"
    """The name that is shown beside scores."""
    layout: Annotated[Name, Affects.TRAINING] = "semantic-kitti"
    """How the files lie below `root`, such as `semantic-kitti`, `rellis`, `nuscenes`,
    `pointcept`, `folder` or `bag`."""
    root: Annotated[str | None, Affects.NOTHING] = None
    """The scans' folder, relative to this file. On the command line it is relative to the
    working folder."""
    topic: Annotated[str | None, Affects.TRAINING] = None
    """For `layout: bag`, the topic of the clouds, if a bag has several."""
    poses: Annotated[list[str], Affects.NOTHING] = Field(default_factory=list)
    """The values of `--poses` that tell where the scans were taken, relative to `root`."""
    label_root: Annotated[str | None, Affects.NOTHING] = None
    """The folder that takes the place of `root` for the labels, if they lie in another tree."""
    train_label_root: Annotated[str | None, Affects.NOTHING] = None
    """The same for the labels of `split.train` alone."""
    train_label_folder: Annotated[str | None, Affects.TRAINING] = None
    """The name of the folders that take the place of `labels` for `split.train`, such as
    `scribbles`."""
    label_field: Annotated[str | None, Affects.TRAINING] = None
    """The scans' field that holds the labels, if those have no file of their own."""
    label_type: Annotated[LabelType, Affects.TRAINING] = "uint32"
    """The type of the values in a `.label` file. Only `uint32` has an instance id in its upper
    half. In every format, -1 and NaN mean that a point has no label."""
    skip_unlabelled: Annotated[bool, Affects.COURSE] = False
    """Whether training and scoring pass over a scan without labels, instead of refusing it."""
    score_no_returns: Annotated[bool, Affects.COURSE] = False
    """Whether a labelled slot without a return counts as a miss, as on the public benchmarks."""
    scoring: Annotated[Literal["all", "seen", "present"], Affects.TRAINING] = "all"
    """The mIoU is the mean over all classes, over those seen in the truth or the prediction, or
    over those present in the truth. For `folder`, `pointcept` and `bag` it is `present` unless it
    is set."""
    scored_classes: Annotated[list[str], Affects.TRAINING] = Field(default_factory=list)
    """The names of the classes that the mIoU counts. If empty, it counts all that are not ignored.
    The others are still learnt and predicted."""
    allow_overlap: Annotated[bool, Affects.COURSE] = False
    """Whether validation scans may be trained on. Their scores are then marked as seen data."""
    split: Annotated[Split, Affects.TRAINING]
    classes: list[ClassEntry]
    """The classes, in the order of the network's outputs."""
    content: Annotated[dict[RawId, NonNegative], Affects.TRAINING] = Field(default_factory=dict)
    """Each id's share or count of the points, by which rare classes weigh more in the loss. If it
    is absent, it is measured on up to 2,000 training scans."""

    @model_validator(mode="before")
    @classmethod
    def _own_data_scores_the_classes_present(cls, raw: Any) -> Any:
        if isinstance(raw, dict) and str(raw.get("layout")).lower() in PLAIN_LAYOUTS:
            return {"scoring": "present"} | raw
        return raw

    @field_validator("classes", mode="before")
    @classmethod
    def _is_a_list_of_classes(cls, raw: list[Any]) -> list[Any]:
        if not (raw and all(isinstance(entry, dict) for entry in raw)):
            raise ValueError("should list classes, as in '- {name: car, ids: [10]}'.")
        if len(raw) > MAX_CLASSES:
            raise ValueError(f"these are {len(raw):,}, and the limit is {MAX_CLASSES:,}.")
        return raw

    @field_validator("classes")
    @classmethod
    def _are_distinct(cls, classes: list[ClassEntry]) -> list[ClassEntry]:
        names = [{e.name.lower(), *map(str.lower, e.aliases)} for e in classes if not e.ignore]
        uses = {
            "id": Counter[object](raw_id for entry in classes for raw_id in set(entry.ids)),
            "name": Counter[object](name for of_class in names for name in of_class),
        }
        problems = [
            f"{count} classes have the {kind} {value}. Make them one, or change it."
            for kind, counter in uses.items()
            for value, count in counter.items()
            if count > 1
        ]
        if all(entry.ignore for entry in classes):
            problems.append("all are ignored, which leaves no class to learn.")
        if problems:
            raise ValueError(" ".join(problems))
        return classes

    @model_validator(mode="after")
    def _content_fits(self) -> Self:
        counted = {raw_id for raw_id, share in self.content.items() if share}
        if strays := counted - self.class_of_id.keys():
            raise ValueError(f"no class has these ids of content: {sorted(strays)}.")
        if self.content and not counted:
            raise ValueError("content is all zero. Leave it out to have it measured.")
        return self

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        names = [entry.name.lower() for entry in self.classes if not entry.ignore]
        for name in self.scored_classes:
            if name.lower() not in names:
                raise ValueError(
                    f"scored_classes has no class '{name}'. {did_you_mean(name, names)}"
                )
        if self.label_field and (self.train_label_root or self.train_label_folder):
            raise ValueError("with label_field, the training labels have no folder of their own.")
        return self

    @property
    def class_of_id(self) -> dict[int, int]:
        """The index of each id's class."""
        return {i: index for index, entry in enumerate(self.classes) for i in entry.ids}

    def class_settings(self) -> Tree:
        """Return each aspect of the classes under a key of its own, for comparing two runs."""
        classes = dict(enumerate(self.classes))
        return {
            "classes.names": [entry.name for entry in self.classes],
            "classes.predicted_ids": {c: e.ids[0] for c, e in classes.items() if e.ids},
            "classes.ids": self.class_of_id,
            "classes.colors": {c: list(e.color) for c, e in classes.items() if e.color},
            "classes.weights": {e.name: e.weight for e in self.classes if e.weight != 1},
            "classes.ignored": [c for c, entry in classes.items() if entry.ignore],
        }
