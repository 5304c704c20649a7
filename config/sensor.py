"""The keys under `dataset.sensor`: how points are read, placed and normalised."""

from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator
from typing_extensions import Self

from rangeseg.config.schema import Affects, NonNegative, Positive, Section

Elevation = Annotated[float, Field(ge=-90, le=90)]
Azimuth = Annotated[float, Field(ge=-360, le=360)]
Width = Annotated[int, Field(ge=16, le=16384)]
# The features that every point has. They are CENet's input.
BASIC_FEATURES = ("range", "x", "y", "z", "intensity")
MAX_FEATURES = 64
# Across less than this angle, the step between two points is mostly the sensor's noise.
COARSE_DEGREES = 0.7
MAX_STRIDE, MAX_BODY_BOXES = 16, 16
BodyBox = tuple[float, float, float, float, float, float]


class ImageSize(Section):
    """The size of the range image. One row for each beam suits most sensors."""

    width: Width = 512
    """The number of columns."""
    height: Annotated[int, Field(ge=2, le=1024)] = 64
    """The number of rows."""


class Mount(Section):
    """The move from the files' frame into the sensor's: first the rotation, then the shift."""

    translation: tuple[float, float, float] = (0, 0, 0)
    """The shift in x, y and z, in metres."""
    rotation: tuple[float, float, float] = (0, 0, 0)
    """Roll, pitch and yaw, in degrees."""


class Sensor(Section):
    """How points are read, placed in the image and normalised. The defaults are KITTI's HDL-64."""

    name: Annotated[str, Affects.NOTHING] = "HDL64"
    """The sensor's name, for people who read the file. It has no effect."""
    fov_up: Elevation = 3
    """The top of the image, in degrees above the horizon. Higher points go into the first row."""
    fov_down: Elevation = -25
    """The bottom of the image. Lower points go into the last row."""
    fov_left: Azimuth = 180
    """The left edge of the image, in degrees from the x axis and positive to the left."""
    fov_right: Azimuth = -180
    """The right edge of the image. Points beyond either edge get no label."""
    img_prop: ImageSize = ImageSize()
    features: tuple[str, ...] = Field(default=BASIC_FEATURES, min_length=1, max_length=MAX_FEATURES)
    """The network's input channels. Each is one of these, a derived one such as `log_range` or
    `elevation`, or any field of the scans' files."""
    coordinates: bool = False
    """Whether three more channels follow the features: x, y and z in metres, with z along `up`.
    `train` sets this to what the network declares."""
    img_means: tuple[float, ...] = (11.71279, -0.1023471, 0.4952, -1.0545, 0.2877)
    """The mean of each feature. `train` measures those of added features, and all of them if the
    list is empty."""
    img_stds: tuple[Positive, ...] = (10.24, 12.295865, 9.4287, 0.8643, 0.1450)
    """The standard deviation of each feature, which is measured likewise."""
    rows: Literal["angle", "beams", "ring", "unfold"] = "angle"
    """A point's row follows from its elevation in even steps, from the nearest of `beams`, from
    its ring, or from its place in KITTI's point order. The last two are held against the
    elevation."""
    beams: list[Elevation] = Field(default_factory=list)
    """The elevation of each beam in degrees, in any order. For `ring` and `unfold`, `train`
    measures them if the list is empty."""
    rings: list[Annotated[int, Field(ge=0, le=65535)]] = Field(default_factory=list)
    """The ring ids from the top beam down. If empty, they are 0, 1 and so on."""
    wrap: bool = False
    """Whether the first and last column of a full circle are neighbours, in the convolutions and
    in post-processing. Training sectors do not wrap."""
    columns: Annotated[list[str], Affects.READING] = Field(default_factory=list)
    """The names of the values that each point has in `.bin` and `.npy` files."""
    value_type: Annotated[
        Literal["float32", "float64", "float16", "int16", "int32"], Affects.READING
    ] = "float32"
    """The type of every value in a `.bin` file."""
    ring_field: Annotated[str, Affects.READING] = "ring"
    """The field that holds the ring. An organised cloud has `grid_row` and `grid_column` too."""
    intensity_field: Annotated[str, Affects.READING] = "auto"
    """The field that holds the intensity, or `none`. `auto` tries the usual names."""
    intensity_scale: Positive = 1
    """The files' intensity is multiplied by this."""
    xyz_scale: Positive = 1
    """The files' unit of length in metres, such as 0.001 for millimetres."""
    fillers: list[tuple[float, float, float]] = Field(default_factory=list, max_length=16)
    """Points that the files hold in the place of a missing return, as NaN or the origin may."""
    filler_range: NonNegative = 0
    """The range, in the files' unit, that they give to a missing return. 0 if there is none."""
    mount: Mount = Mount()
    up: tuple[float, float, float] = (0, 0, 1)
    """The direction away from the ground, in the sensor's frame. The features on a point's
    surroundings take their heights along it."""
    body: Annotated[list[BodyBox], Field(max_length=MAX_BODY_BOXES)] | None = None
    """Boxes round the sensor's carrier, each as its least x, y and z and then its greatest, after
    the mount. Returns in them count as none. Without it, `init` and `train` measure it."""
    min_range: NonNegative = 0
    """Returns nearer than this many metres, after the mount, get no label, and count as misses.
    They are obstacles."""
    max_range: Positive = 1000
    """Returns further away than this are left out likewise."""

    @field_validator("features")
    @classmethod
    def _distinct(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(name.strip().lower() for name in given)
        if "" in names or len(set(names)) < len(names):
            raise ValueError(f"name each feature once; got [{', '.join(given)}].")
        return names

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        rules = {
            "fov_up must be above fov_down.": self.fov_up > self.fov_down,
            "fov_left must exceed fov_right, by at most 360.": 0 < self.span <= 360,
            "up must point to the side of z. Turn the sensor over with mount.": self.up[2] > 0,
            "each box of body needs its least x, y and z first.": all(
                box[axis] < box[axis + 3] for box in self.body or () for axis in range(3)
            ),
            "min_range must be below max_range.": self.min_range < self.max_range,
            f"img_means and img_stds need one value for each of {', '.join(self.features)}. "
            "Set both to [] to have them measured.": self._statistics_fit(),
            "rings must list one distinct id for each image row, top beam first.": (
                not self.rings or len(set(self.rings)) == len(self.rings) == self.img_prop.height
            ),
            "rows: beams needs one distinct angle in beams for each image row.": (
                self.rows != "beams"
                or len(set(self.beams)) == len(self.beams) == self.img_prop.height
            ),
            "columns must name x, y and z.": (
                not self.columns or {"x", "y", "z"} <= {name.lower() for name in self.columns}
            ),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ValueError(" ".join(broken))
        return self

    def _statistics_fit(self) -> bool:
        """Tell whether `img_means` and `img_stds` can be matched with the features.

        Shorter lists fit only if they cover leading basic features, so that no value is misplaced.
        """
        given = len(self.img_means)
        if given != len(self.img_stds):
            return False
        if given in (0, len(self.features)):
            return True
        covers_basic_ones = self.features[:given] == BASIC_FEATURES[:given]
        return given < len(self.features) and covers_basic_ones and self.features != BASIC_FEATURES

    @property
    def channels(self) -> int:
        """The number of channels in the network's input."""
        return len(self.features) + 3 * self.coordinates

    @property
    def unmeasured(self) -> tuple[str, ...]:
        """The features that have no mean and std yet."""
        return self.features[len(self.img_means) :]

    @property
    def means(self) -> dict[str, float]:
        return dict(zip(self.features, self.img_means, strict=False))

    @property
    def stds(self) -> dict[str, float]:
        return dict(zip(self.features, self.img_stds, strict=False))

    @property
    def span(self) -> float:
        """The horizontal field of view, in degrees."""
        return self.fov_left - self.fov_right

    @property
    def full_circle(self) -> bool:
        return self.span == 360

    @property
    def wraps(self) -> bool:
        """Whether the first and the last column of an uncropped image are neighbours."""
        return self.wrap and self.full_circle

    @property
    def rows_are_given(self) -> bool:
        """Whether a point's row comes with the scan, and not from the point's place."""
        return self.rows in ("ring", "unfold")

    @property
    def knows_beams(self) -> bool:
        """Whether `beams` has the elevation of each row."""
        return len(self.beams) == self.img_prop.height

    @property
    def has_intensity(self) -> bool:
        return self.intensity_field.lower() != "none"

    @property
    def coarse_columns(self) -> int:
        """The number of columns that make up `COARSE_DEGREES`."""
        return min(max(1, round(COARSE_DEGREES * self.img_prop.width / self.span)), MAX_STRIDE)

    def at_width(self, width: int) -> Self:
        """Return the same sensor with an image of that many columns."""
        size = self.img_prop.model_copy(update={"width": width})
        return self.model_copy(update={"img_prop": size})
