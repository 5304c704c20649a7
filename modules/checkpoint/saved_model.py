"""A checkpoint as a model to predict with or to start from, be it rangeseg's or CENet's."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from rangeseg.common import outputs
from rangeseg.common.errors import UserError, reading
from rangeseg.common.files import expand
from rangeseg.config import cenet, yaml_io
from rangeseg.config.load import Config, Overrides, load_config, restore_config
from rangeseg.config.presets import PRESETS
from rangeseg.config.sensor import BASIC_FEATURES
from rangeseg.modules.checkpoint import Checkpoint, CodeRecord, Weights, is_rangesegs, tensor_file

RUN_NAMES = ("best.pt", "last.pt", "previous.pt")
CENET_NAMES = tuple(
    name + end for name in ("SENet", "SalsaNext") for end in ("_valid_best", "", "_train_best")
)
TORCH_STARTS = (b"PK", b"\x80")  # a zip archive, or the pickle of an older torch
CENET_CONFIGS = ("arch_cfg.yaml", "data_cfg.yaml")
# The model that comes with rangeseg. A checkpoint or a run folder of that name goes before it.
STARTER = "starter"
STARTER_PATH = PRESETS / "starter.pt"


def find_checkpoint(place: Path) -> Path | None:
    """Return the checkpoint that a path means: itself, or the best one of a run folder."""
    names = (*RUN_NAMES, *CENET_NAMES)
    return next((p for p in (place, *(place / name for name in names)) if p.is_file()), None)


@dataclass(frozen=True)
class SavedModel:
    """Weights and what is known of them. `config` is None for CENet's without their files."""

    path: Path
    digest: str  # SHA-256 of the bytes that were loaded; a running job may replace the file
    weights: Weights
    config: Config | None
    from_cenet: bool = False
    on_poss_images: bool = False  # trained on CENet's own images of SemanticPOSS
    profile: dict[str, float] = field(default_factory=dict)
    trained_on: list[str] = field(default_factory=list)  # keys for `KnownScans`
    user_code: list[CodeRecord] = field(default_factory=list)
    pretrained: bool = False  # its run began from other weights

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the input channels that the weights take."""
        return self.config.sensor.features if self.config else BASIC_FEATURES

    @property
    def is_for_any_sensor(self) -> bool:
        """Whether it has been trained on many sensors, and so has none of its own."""
        return self.profile.get("sensors", 1) > 1

    def configured(self, overrides: Overrides = (), root: Path | None = None) -> Config:
        if self.config is None:
            raise UserError(
                f"{self.path} does not say its activation, sensor or classes. "
                f"Put CENet's {' and '.join(CENET_CONFIGS)} beside it."
            )
        if self.on_poss_images:
            raise UserError(
                f"{self.path} was trained on CENet's own SemanticPOSS images, whose empty pixels "
                "are not zero, and would mislabel rangeseg's. Fine-tune from it with train -p."
            )
        return self.config.changed(overrides, root)


def read_model_file(place: str | Path) -> tuple[Path, bytes]:
    """Return the path and the content of the checkpoint or ONNX file that `place` means."""
    path = find_checkpoint(expand(place))
    path = path or (STARTER_PATH if str(place).lower() == STARTER else None)
    if path is None:
        raise UserError(
            f"{place} is neither a checkpoint nor a run folder that holds one, nor `{STARTER}`."
        )
    _refuse_scans(path)
    return path, tensor_file.read_bytes(path)


def is_onnx(path: Path, content: bytes) -> bool:
    """Tell an ONNX file by its name, or by its start: the IR version, then the exporter's name."""
    return path.suffix.lower() == ".onnx" or content[2:11] == b"\x12\x07pytorch"


def open_checkpoint(place: str | Path) -> SavedModel:
    """Open a checkpoint of rangeseg or CENet, or the best one of a run folder."""
    return read_checkpoint(*read_model_file(place))


def read_checkpoint(path: Path, stored: bytes) -> SavedModel:
    """Return the model in the bytes of a checkpoint, and refuse those of an ONNX file."""
    if is_onnx(path, stored):
        raise UserError(f"{path} is an ONNX file, and this needs the checkpoint behind it.")
    digest = outputs.digest(stored)
    content = tensor_file.parse(stored, path)
    if not is_rangesegs(content):
        weights = {key.removeprefix("module."): w for key, w in content["state_dict"].items()}
        return _cenet_model(path, digest, weights)

    checkpoint = Checkpoint.of(content, path)
    facts = checkpoint.facts
    return SavedModel(
        path,
        digest,
        checkpoint.weights,
        _at_its_width(restore_config(facts.config, str(path)), checkpoint.width),
        profile=facts.profile,
        trained_on=[*facts.trained_on, *facts.also_seen],
        user_code=facts.user_code,
        pretrained=bool(facts.pretrained),
    )


def _refuse_scans(path: Path) -> None:
    """Refuse by its first bytes a file that is no model, such as a bag of many GB."""
    with reading(path), path.open("rb") as file:
        start = file.read(16)
    if not (start.startswith(TORCH_STARTS) or is_onnx(path, start)):
        raise UserError(
            f"{path} is damaged or not a checkpoint. The model comes first, and then the scans."
        )


def _at_its_width(config: Config, width: int) -> Config:
    """Return `config` with its image fixed at `width`, at which the weights were last trained."""
    keys = {"dataset.sensor.img_prop.width": width, "train.widths": {}}
    if config.arch.train.widths:  # the stride has followed the schedule
        keys["network.column_stride"] = config.arch.column_stride
    return config.changed(keys)


def _cenet_model(path: Path, digest: str, weights: Weights) -> SavedModel:
    """Return CENet's weights as a model, with the configuration in the two files beside them."""
    model = SavedModel(path, digest, weights, None, from_cenet=True)
    arch, data = (path.with_name(name) for name in CENET_CONFIGS)
    if not (arch.is_file() and data.is_file()):
        return model
    config = load_config(arch, data)
    if config.arch.network.name == "hardnet":  # CENet's hardnet ignores the file's activation
        config = config.changed({"network.activation": "LeakyReLU"})
    on_poss = cenet.was_trained_on_poss(yaml_io.read_mapping(arch))
    return replace(model, config=config, on_poss_images=on_poss)
