"""Semantic segmentation of LiDAR scans through range images.

The names in `__all__` are the whole public Python surface; docs/python.md describes them.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rangeseg.common.errors import UserError
    from rangeseg.modules.evaluation.evaluate import evaluate
    from rangeseg.modules.inference.stored_network import load_network
    from rangeseg.modules.networks.traits import Traits
    from rangeseg.modules.predict.segmenter import Segmenter
    from rangeseg.modules.training.run import train

__version__ = "0.3.0"
__all__ = ["Segmenter", "Traits", "UserError", "evaluate", "load_network", "train"]

# In a checkout, common, config, dataset and modules are links to the folders beside this one.
# Where git makes no links, as on Windows, those folders are searched directly.
if not Path(__file__).with_name("common").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    "Segmenter": "rangeseg.modules.predict.segmenter",
    "Traits": "rangeseg.modules.networks.traits",
    "UserError": "rangeseg.common.errors",
    "evaluate": "rangeseg.modules.evaluation.evaluate",
    "load_network": "rangeseg.modules.inference.stored_network",
    "train": "rangeseg.modules.training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rangeseg' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
