"""The data file: where the scans are, their classes and their splits."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator
from typing_extensions import Self

from rangeseg.config.schema import Name, NonNegative, Section

# A .label file keeps the class in 16 bits, and 65535 stands for "no label" there.
NO_LABEL = 65535
RawId = Annotated[int, Field(ge=0, lt=NO_LABEL)]
MAX_CLASSES = 1024
ClassId = Annotated[int, Field(ge=0, lt=MAX_CLASSES)]
Byte = Annotated[int, Field(ge=0, le=255)]
LabelType = Literal[
    "uint32", "uint8", "int8", "uint16", "int16", "int32", "int64", "float32", "float64", "text"
]
SPLITS = ("train", "valid", "test")
# No benchmark has these layouts, so no benchmark's score applies to them.
OWN_LAYOUTS = ("folder", "pointcept", "bag")
# The servers of these benchmarks refuse a prediction that holds an ignored class.
LAYOUTS_WITHOUT_IGNORED_CLASS = ("nuscenes",)


class Split(Section):
    """Which scans serve which purpose. The layout decides what the entries name: sequences, list
    files (`rellis`), scenes or table folders (`nuscenes`), bags (`bag`), or folders, files and
    ranges such as `first.pcd .. last.pcd` (`folder`)."""

    train: list[str] = Field(default_factory=list)
    """The scans to train on."""
    valid: list[str] = Field(default_factory=list)
    """The scans to score on."""
    test: list[str] = Field(default_factory=list)
    """Further scans to predict, which need no labels."""


class Data(Section):
    """The data file. An id is a value in the label files, and a class an output of the network.
    [One table, `classes`](configuration.md#classes-in-one-table), can stand for `labels` and all
    the keys after it."""

    name: str = "data"
    """The name that is shown beside scores."""
    layout: Name = "semantic-kitti"
    """How the files lie below `root`, such as `semantic-kitti`, `rellis`, `nuscenes`,
    `pointcept`, `folder` or `bag`."""
    root: str | None = None
    """The scans' folder, relative to this file. On the command line it is relative to the
    working folder."""
    topic: str | None = None
    """For `layout: bag`, the topic of the clouds, if a bag has several."""
    label_root: str | None = None
    """The folder that takes the place of `root` for the labels, if they lie in another tree."""
    label_field: str | None = None
    """The scans' field that holds the labels, if those have no file of their own."""
    label_type: LabelType = "uint32"
    """The type of the values in a `.label` file. Only `uint32` has an instance id in its upper
    half. In every format, -1 and NaN mean that a point has no label."""
    skip_unlabelled: bool = False
    """Whether training and scoring pass over a scan without labels, instead of refusing it."""
    score_no_returns: bool = False
    """Whether a labelled slot without a return counts as a miss, as on the public benchmarks."""
    scoring: Literal["all", "seen", "present"] = "all"
    """The mIoU is the mean over all classes, over those seen in the truth or the prediction, or
    over those present in the truth. For `folder`, `pointcept` and `bag` it is `present` unless it
    is set."""
    allow_overlap: bool = False
    """Whether validation scans may be trained on. Their scores are then marked as seen data."""
    split: Split
    labels: dict[RawId, str]
    """The name of each id."""
    color_map: dict[RawId, tuple[Byte, Byte, Byte]] = Field(default_factory=dict)
    """The colour of each id, as blue, green, red."""
    content: dict[RawId, NonNegative] = Field(default_factory=dict)
    """Each id's share or count of the points, by which rare classes weigh more in the loss. If it
    is absent, it is measured on up to 2,000 training scans."""
    learning_map: dict[RawId, ClassId]
    """The class of each id. Several ids with one class are merged."""
    learning_map_inv: dict[ClassId, RawId]
    """The id that predictions give for each class."""
    learning_ignore: dict[ClassId, bool] = Field(default_factory=dict)
    """A class marked true is left out of the loss and the score, and is never predicted."""
    class_names: dict[ClassId, str] = Field(default_factory=dict)
    """A name for a class, where the name of its id does not fit."""

    @model_validator(mode="before")
    @classmethod
    def _few_enough_classes(cls, raw: Any) -> Any:
        """One line on the limit, instead of one for each class beyond it."""
        classes = raw.get("learning_map_inv") if isinstance(raw, dict) else None
        if isinstance(classes, dict) and len(classes) > MAX_CLASSES:
            raise ValueError(
                f"learning_map_inv has {len(classes):,} classes, and the limit is "
                f"{MAX_CLASSES:,}. Merge classes in learning_map."
            )
        return raw

    @model_validator(mode="before")
    @classmethod
    def _own_data_scores_the_classes_present(cls, raw: Any) -> Any:
        if isinstance(raw, dict) and str(raw.get("layout")).lower() in OWN_LAYOUTS:
            return {"scoring": "present"} | raw
        return raw

    @model_validator(mode="after")
    def _tables_agree(self) -> Self:
        classes, inverse = set(self.learning_map_inv), self.learning_map_inv
        # Such a class is never predicted, so its id is never written.
        unused = {c for c, ignored in self.learning_ignore.items() if ignored}
        unused -= set(self.learning_map.values())
        strays = {
            "learning_map_inv must number the classes from 0, but lacks": (
                set(range(len(classes))) - classes
            ),
            "learning_map_inv lacks these classes of learning_map:": (
                set(self.learning_map.values()) - classes
            ),
            "learning_map_inv lacks these classes of learning_ignore:": (
                set(self.learning_ignore) - classes
            ),
            "labels lacks these ids of learning_map_inv:": set(inverse.values()) - set(self.labels),
            "learning_map lacks these ids of content:": (
                {i for i, share in self.content.items() if share} - set(self.learning_map)
            ),
            "learning_map does not undo learning_map_inv for the classes": (
                {c for c, i in inverse.items() if self.learning_map.get(i) != c} - unused
            ),
        }
        problems = [f"{rule} {sorted(found)}." for rule, found in strays.items() if found]
        if all(self.learning_ignore.get(c) for c in classes):
            problems.append("learning_ignore leaves no class to learn.")
        if self.content and not any(self.content.values()):
            problems.append("content is all zero. Leave it out to have it measured.")
        if problems:
            raise ValueError(" ".join(problems))
        return self
