"""The architecture file. A key that is absent keeps CENet's behaviour."""

import math
from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from rangeseg.config.schema import (
    Affects,
    Chance,
    Count,
    Name,
    Natural,
    NonNegative,
    Positive,
    Section,
)
from rangeseg.config.sensor import MAX_STRIDE, Sensor, Width
from rangeseg.config.yaml_io import typed

# The projection numbers pixels in float32.
MAX_PIXELS = 2**24
MAX_EPOCH_STEPS = 100_000
Fraction = Annotated[float, Field(ge=0, lt=1)]
Blocks = Annotated[int, Field(ge=1, le=64)]
DEFAULT_TERMS = {"cross_entropy": 1.0, "lovasz": 1.5, "boundary": 1.0}


class Network(Section):
    """The network and its size."""

    name: Name = "res"
    """The network: `voxel_unet`, `unet`, `res`, `hardnet` or `fid`. `--network` sets it to
    `custom`."""
    args: Annotated[dict[str, JsonValue], BeforeValidator(typed)] = Field(default_factory=dict)
    """Keywords for your own network, as in `{width: 64, dropout: 0.1}`."""
    activation: Literal["LeakyReLU", "Hardswish", "SiLU", "ReLU"] = "Hardswish"
    """The activation function."""
    channels: Annotated[int, Field(ge=2, le=1024)] = 128
    """The network's width. 16 to 32 suit a CPU."""
    blocks: tuple[Blocks, Blocks, Blocks, Blocks] = (3, 4, 6, 3)
    """The number of residual blocks in each of the four stages, if the network has such blocks.
    In `voxel_unet`, the first two are the image's stages. The third counts the convolutions in the
    two finer sizes of voxels together, and the last those on the way down in each coarser size."""
    column_stride: Annotated[int, Field(ge=0, le=MAX_STRIDE)] = 0
    """A network that groups columns takes this many together, and parts them again at its end. 0
    means as many as make up 0.7 degrees, which are 4 of a full turn's 2,048."""
    voxel_size: Annotated[float, Field(ge=0, le=10)] = 0
    """The width of `voxel_unet`'s finest voxels in metres. Setting it to 0 gives `unet`, which
    has none, and looks at its image from above instead."""
    head_channels: Annotated[int, Field(ge=0, le=4096)] = 0
    """The width of the head's first layer in CENet's three networks. 0 means twice `channels`, or
    four times for `fid`."""
    aux_heads: bool = True
    """Whether auxiliary heads on the encoder's stages are trained with the same loss."""


class Loss(Section):
    """The loss, which is a weighted sum of terms."""

    terms: dict[str, NonNegative] = Field(default_factory=DEFAULT_TERMS.copy)
    """The weight of each term. `focal`, `dice` and `label_smoothing` exist beside these. A given
    table replaces the default whole."""
    aux_weight: NonNegative = 1
    """The weight of each auxiliary head's loss."""
    pixels: Natural = 0
    """The loss and the training scores look at no more pixels of each image than this, evenly
    scattered. 0 means all of them."""
    weight_epsilon: Positive = 0.001
    """A class's weight in the loss is 1 / (its share of the points + `weight_epsilon`)."""

    @field_validator("terms")
    @classmethod
    def _some_term(cls, terms: dict[str, float]) -> dict[str, float]:
        if not any(terms.values()):
            raise ValueError("give some term a weight above 0, as in {cross_entropy: 1}.")
        return terms

    @model_validator(mode="after")
    def _outlines_are_whole(self) -> Self:
        if self.pixels and self.terms.get("boundary"):
            raise ValueError("the boundary loss needs whole images. Set loss.pixels to 0.")
        return self


class Cosine(Section):
    """The settings of `schedule: cosine`: a warm-up, a cosine fall, and restarts."""

    min_lr: NonNegative = 0.0001
    """The learning rate at the start and at the end of each cycle."""
    max_lr: Positive = 0.01
    """The learning rate at the end of the warm-up."""
    first_cycle: Positive = 50
    """The length of the first cycle in epochs, its warm-up included."""
    cycle: Annotated[float, Field(ge=1)] = 1
    """Each restart makes the fall this many times longer."""
    warmup_epochs: NonNegative = 1
    """The length of each cycle's warm-up, in epochs."""
    gamma: Positive = 1
    """Each restart multiplies `max_lr` by this."""
    restarts: list[Annotated[int, Field(ge=2)]] = Field(default_factory=list)
    """The epochs, counted from 1, with which a new cycle begins. They take the place of
    `first_cycle` and `cycle`, and the last cycle ends with the run."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.warmup_epochs >= self.first_cycle or self.min_lr > self.max_lr:
            raise ValueError("warmup_epochs must be below first_cycle, and min_lr at most max_lr.")
        return self


class Decay(Section):
    """The settings of `schedule: decay`: a warm-up, then an exponential fall."""

    lr: Positive = 0.01
    """The learning rate at the end of the warm-up."""
    warmup_epochs: NonNegative = 1
    """The length of the warm-up, in epochs."""
    lr_decay: Annotated[float, Field(gt=0, le=1)] = 0.99
    """The learning rate falls by this factor in each epoch."""


class OneCycle(Section):
    """The settings of `schedule: one_cycle`: a warm-up, then a cosine fall to 0 at the end."""

    max_lr: Positive = 0.005
    """The learning rate at the end of the warm-up."""
    warmup: Fraction = 0.1
    """The share of the run that the warm-up takes."""


class Optimizer(Section):
    """The optimiser, and the schedule of its learning rate."""

    name: Literal["sgd", "adamw", "muon"] = "sgd"
    """The optimiser. `muon` takes the learning rate and the weight decay that suit `adamw`."""
    momentum: Fraction = 0.9
    """The momentum of SGD and Muon, and AdamW's beta 1. Beta 2 is 0.99."""
    weight_decay: NonNegative = 0.0001
    """The weight decay."""
    decay_norms: bool = True
    """Whether batch norms and biases get weight decay too."""
    clip_norm: NonNegative = 0
    """The gradient's norm is clipped to this. 0 turns clipping off."""
    ema: Fraction = 0
    """The decay of a moving average of the weights, which is then validated and saved. 0 is off."""
    fine_tuning: Annotated[Positive, Affects.COURSE] = 1
    """A factor on the learning rate, for a run that starts from `starter` or from `-p` weights."""
    schedule: Annotated[Literal["cosine", "decay", "one_cycle"], Affects.COURSE] = "cosine"
    """The schedule of the learning rate. Its settings are in the section of that name."""
    cosine: Annotated[Cosine, Affects.COURSE] = Cosine()
    decay: Annotated[Decay, Affects.COURSE] = Decay()
    one_cycle: Annotated[OneCycle, Affects.COURSE] = OneCycle()


class Augment(Section):
    """Random changes to the training scans. Each key means the same, whatever `crop` is."""

    probability: Chance = 0.5
    """The share of the scans that get the changes from `drop` to `beam_drop`."""
    drop: Fraction = 0.39
    """Up to this share of the points is dropped."""
    mirror: Chance = 0.5
    """The chance that left and right are swapped."""
    shift: Chance = 0.5
    """The chance of a shift by up to 5 m in x, 3 m in y and 1 m downwards. Where rows do not
    follow from the angle, a point keeps its row, so only small shifts give a realistic scan."""
    shift_scale: NonNegative = 1
    """A factor on that shift."""
    rotate: Chance = 0.5
    """The chance of a turn about z. Its sigma is 90 degrees, or a twentieth of a narrow view."""
    scale: Fraction = 0
    """The scene is scaled by a factor between exp(-scale) and exp(scale)."""
    jitter: NonNegative = 0
    """The sigma of the noise that each point gets, in metres."""
    intensity_scale: Fraction = 0
    """The intensity is scaled by a factor between exp(-intensity_scale) and its inverse."""
    intensity_drop: Chance = 0
    """The chance that every point gets the mean intensity."""
    beam_drop: Fraction = 0
    """Up to this share of the image's rows is dropped."""
    faults: Chance = 0
    """The chance that a scan gets each of a sensor's faults: noise in the range, returns from
    behind a surface, snow or dust, fog, dark materials, dead beams, and another gain."""
    polar_swap: Chance = 0
    """The chance that about half of a sector's columns come from another scan (PolarMix)."""
    polar_paste: Chance = 0
    """The chance that a sector gets another scan's `paste_classes`, where they are in front."""
    objects: Annotated[float, Field(ge=0, le=64)] = 0
    """The number of whole objects of `paste_classes` that each quarter turn of a scan gets. They
    are cut out of the training scans, and stand on the ground at a new range."""
    paste_classes: list[str] = Field(default_factory=list)
    """The names of the classes to paste. If empty, they are those under 2% of the points for
    `polar_paste`, and under 5% for `objects`."""
    laser_mix: Chance = 0
    """The chance that every second band of rows comes from another scan (LaserMix)."""

    @property
    def moves_points(self) -> bool:
        """Whether augmentation can move a point into another pixel, apart from mirroring."""
        return self.probability > 0 and any((self.shift, self.rotate, self.jitter))

    @property
    def mixes(self) -> bool:
        """Whether a sector can take pixels from another scan."""
        return any((self.polar_swap, self.polar_paste, self.laser_mix))


class Train(Section):
    """The length of a run, its batches, and how it computes."""

    max_epochs: Annotated[Count, Affects.COURSE] = 100
    """The length of the run."""
    epoch_steps: Annotated[int, Field(ge=0, le=MAX_EPOCH_STEPS)] = 0
    """The number of steps in an epoch, however many scans there are. With 0, an epoch is one pass
    over the scans. `--minutes` sets this key and `max_epochs`."""
    validate_epochs: Annotated[Count, Affects.COURSE] = 1
    """Validation runs after this many epochs, and after the last one."""
    validation_scans: Natural = 0
    """The validations before the last one score only this many scans, which also choose `best.pt`.
    0 means all of them."""
    patience: Annotated[Natural, Affects.COURSE] = 0
    """The run ends after this many validations at the last width without a better score.
    0 turns early stopping off."""
    max_skipped: Annotated[Count, Affects.NOTHING] = 20
    """The run fails after this many steps in a row whose loss or gradient was not finite."""
    pretrained: Annotated[Literal["none", "starter"], Affects.NOTHING] = "none"
    """The weights that a new run starts from, unless `-p` names others or `none`. A network that
    differs from that of `starter` starts at random."""
    freeze: list[str] = Field(default_factory=list)
    """The parts that do not learn, by their names in the run's `model.txt`. `*` is a wildcard."""
    batch_size: Count = 6
    """The number of scans in one optimiser step, over all devices together."""
    accumulate: Annotated[Count, Affects.COURSE] = 1
    """Each device splits its share of a batch into this many passes, which saves memory."""
    sync_bn: Annotated[bool | Literal["auto"], Affects.COURSE] = "auto"
    """Whether batch norm pools the scans of all ranks. `auto` does so on GPUs that get fewer than
    two scans in a pass."""
    last_batch: Literal["keep", "pad", "drop"] = "keep"
    """An epoch's short last batch is kept, padded with scans that the loss omits, or dropped."""
    sampler: Literal["uniform", "balanced"] = "uniform"
    """With `balanced`, half of the draws pick a class, and then a scan by its points of it."""
    augment: Augment = Augment()
    crop: Annotated[float, Field(gt=0, le=1)] = 1
    """Training sees a sector of each scan: this share of the image's width, at a random azimuth."""
    sectors: Annotated[int, Field(ge=1, le=64)] = 1
    """The number of sectors that a step takes from each of its scans, evenly spaced. It takes no
    more than fit side by side."""
    widths: dict[Count, Width] = Field(default_factory=dict)
    """The image's width from a given epoch on, as in `{1: 512, 41: 1024}`. A checkpoint predicts
    at the width of its epoch."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The seed decides the first weights, the order of the scans and their augmentation."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], Affects.COURSE] = "auto"
    """The network's number format. `auto` takes the fastest that the hardware has."""
    cpu_speedups: Annotated[bool, Affects.NOTHING] = True
    """Whether a built-in network's wide layers use Winograd convolution and recompute their
    activations on a CPU. Only speed, memory and rounding change."""
    compile: Annotated[bool, Affects.NOTHING] = False
    """Whether training uses `torch.compile`. This is meant for GPUs, where it is unmeasured."""
    workers: Annotated[Natural, Affects.NOTHING] = 12
    """The number of loader processes of each rank, which gets at most its share of the cores."""

    @field_validator("sync_bn", mode="wrap")
    @classmethod
    def _auto_or_switch(cls, value: object, as_declared: ValidatorFunctionWrapHandler) -> object:
        try:
            return as_declared("auto" if str(value).lower() == "auto" else value)
        except ValidationError as error:  # which has one finding for each of the two types
            raise ValueError(f"should be auto, true or false; got {value!r}.") from error

    @property
    def sectors_per_scan(self) -> int:
        """The number of sectors that a step takes from each scan: `sectors`, or as many as fit."""
        return min(self.sectors, math.floor(1 / self.crop + 1e-6))


class Logging(Section):
    """What a run writes into its folder, and how often."""

    report_steps: Count = 50
    """The log gets a line after this many steps."""
    save_minutes: NonNegative = 15
    """`last.pt` is written after this many minutes, as well as after each epoch. 0 is off."""
    save_epochs: Natural = 0
    """A checkpoint of its own is kept after this many epochs. 0 is off."""
    histograms: bool = False
    """Whether TensorBoard gets histograms of the weights and gradients."""
    draw_validation: bool = True
    """Whether each validation draws four of its scans."""
    draw_training: bool = False
    """Whether training scans are drawn too."""
    draw_steps: Count = 50
    """With `draw_training`, a training scan is drawn after this many steps."""


class Knn(Section):
    """The settings of the kNN vote."""

    neighbours: Count = 7
    """The number of pixels that vote on a point."""
    window: Annotated[int, Field(ge=1, le=31)] = 7
    """The side of the window that they come from. The method `nearest` uses it too."""
    sigma: Positive = 1
    """The sigma, in pixels, of the Gaussian that favours the window's centre."""
    cutoff: float = 2
    """A pixel whose range differs by more than this many metres has no vote. 0 is no limit."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.window % 2 == 0 or self.neighbours > self.window**2:
            raise ValueError("the window's side must be odd, and it must hold all the neighbours.")
        return self


class Post(Section):
    """The back-projection from the network's pixels to the points, and test-time augmentation."""

    method: Literal["knn", "nearest", "blend", "smooth", "none"] = "knn"
    """How a point gets its class from the pixels round it."""
    knn: Knn = Knn()
    interleave: Annotated[int, Field(ge=1, le=8)] = 1
    """Each scan is dealt out to this many images, so that fewer of its points are hidden."""
    mirror: bool = False
    """Whether the prediction is averaged with that of the mirrored scan."""
    rotations: Annotated[int, Field(ge=1, le=16)] = 1
    """The prediction is averaged over this many evenly spaced turns of the scan."""
    same_range: Annotated[float, Field(ge=0, le=0.01)] = 0
    """Ranges that differ by about this share or less count as equal, in `nearest`, `smooth` and a
    network's groups of columns. With 0, each runtime's rounding chooses among such pixels."""

    def __str__(self) -> str:
        parts: list[str] = [self.method]
        if self.method == "knn":
            layout = "knn (k {neighbours}, window {window}, sigma {sigma:g}, cutoff {cutoff:g})"
            parts = [layout.format(**dict(self.knn))]
        if self.interleave > 1:
            parts.append(f"{self.interleave} interleaved images")
        if self.mirror:
            parts.append("mirrored")
        if self.rotations > 1:
            parts.append(f"{self.rotations} rotations")
        return ", ".join(parts)


class Dataset(Section):
    """What the network needs to know of the scans."""

    sensor: Sensor = Sensor()


class Arch(Section):
    """The architecture file: the network, its training, and how scans become images."""

    network: Network = Network()
    loss: Annotated[Loss, Affects.TRAINING] = Loss()
    optimizer: Annotated[Optimizer, Affects.TRAINING] = Optimizer()
    train: Annotated[Train, Affects.TRAINING] = Train()
    logging: Annotated[Logging, Affects.NOTHING] = Logging()
    post: Post = Post()
    dataset: Dataset = Field(default=Dataset(), validate_default=True)

    @field_validator("dataset")
    @classmethod
    def _suits_post(cls, dataset: Dataset, info: ValidationInfo) -> Dataset:
        post = info.data.get("post")
        if post and post.rotations > 1 and not dataset.sensor.full_circle:
            raise ValueError("the sensor does not see a full circle, so post.rotations must be 1.")
        size = dataset.sensor.img_prop
        if post and size.height * size.width * post.interleave > MAX_PIXELS:
            raise ValueError(f"img_prop times post.interleave exceeds {MAX_PIXELS:,} pixels.")
        return dataset

    @property
    def trains_aux_heads(self) -> bool:
        return self.network.aux_heads and self.loss.aux_weight > 0

    @property
    def wraps_in_training(self) -> bool:
        """Whether the first and the last column of a training image are neighbours."""
        return self.dataset.sensor.wraps and self.train.crop == 1

    def width_at(self, epoch: int) -> int:
        """Return the image's width in `epoch`, counted from 0. `train.widths` counts from 1."""
        begun = [first for first in self.train.widths if first <= epoch + 1]
        return self.train.widths[max(begun)] if begun else self.dataset.sensor.img_prop.width

    def crop_width(self, width: int) -> int:
        """Return the number of columns that training cuts out of an image of that width."""
        return max(16, round(width * self.train.crop))

    @property
    def whole_stride(self) -> int:
        """The number of projected columns in one of the network's groups of columns.

        That is `column_stride` times `post.interleave`, which widens the projection.
        """
        return self.column_stride * self.post.interleave

    @property
    def column_stride(self) -> int:
        """The effective stride: the key's value, or 0.7 degrees of columns if that is 0.

        With `train.widths`, the columns are those of the last width.
        """
        sensor, widths = self.dataset.sensor, self.train.widths
        if widths:
            sensor = sensor.at_width(widths[max(widths)])
        return self.network.column_stride or sensor.coarse_columns
