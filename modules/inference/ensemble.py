"""Several models as one, which gives each point the mean of their probabilities."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rangeseg.common.errors import UserError
from rangeseg.common.outputs import digest
from rangeseg.common.text import listed
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import Cloud, to_cloud
from rangeseg.dataset.scan import Scan, scan_from
from rangeseg.modules.checkpoint.saved_model import SavedModel
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.pipeline import Extras, Outputs


def _classes_by_name(model: SavedModel) -> dict[str, int]:
    """Return the classes that a model can predict, by their names in lower case."""
    classes = ClassMap(model.configured().data)
    return {classes.names[index].lower(): index for index in classes.scored.tolist()}


class EnsembleLabeller(Labeller):
    """A labeller whose members each project and back-project a scan by their settings.

    The first one says how the scans are read, and gives the classes their order and their ids.
    """

    def __init__(self, members: Sequence[Labeller]) -> None:
        first, models = members[0], [member.model for member in members]
        weights = digest(" ".join(model.digest for model in models).encode())
        trained_on = [key for model in models for key in model.trained_on]
        together = replace(first.model, digest=weights, trained_on=trained_on)
        super().__init__(together, first.config, first.warn)
        self.members = members
        self.precision = " and ".join(dict.fromkeys(member.precision for member in members))

        by_name = list(map(_classes_by_name, models))
        for member, classes in zip(members, by_name, strict=True):
            member.prepare(["probabilities"])
            if odd := classes.keys() ^ by_name[0].keys():
                raise UserError(
                    f"{first.model.path} and {member.model.path} cannot be averaged, since only "
                    f"one of them has these classes: {listed(sorted(odd))}."
                )
        names = [name for name, index in by_name[0].items() if not self.classes.ignored[index]]
        # For each member, its columns of the first one's classes.
        self._columns = [[classes[name] for name in names] for classes in by_name]

    def predict(self, scan: Scan, cloud: Cloud, extras: Extras = ()) -> Outputs:
        total = self.members[0].predict(scan, cloud, ["probabilities"])["probabilities"]
        for member, columns in zip(self.members[1:], self._columns[1:], strict=True):
            sensor, source = member.config.sensor, f"the input of {member.model.path}"
            its_scan = scan_from(scan.fields, sensor, source)
            outputs = member.predict(
                its_scan, to_cloud(its_scan, sensor, source), ["probabilities"]
            )
            total[:, self._columns[0]] += outputs["probabilities"][:, columns]
        # A model has no say on a point outside its image, and gives it zeros.
        voters = total.sum(1, keepdim=True)
        mean = total / voters.clamp(min=1e-30)
        confidence, classes = mean.max(1)
        classes = classes.where(voters[:, 0] > 0, self.classes.void)
        outputs = {"classes": classes, "confidence": confidence, "probabilities": mean}
        return {name: outputs[name] for name in ("classes", *extras)}

    def settings(self) -> dict[str, Any]:
        configs = [member.config for member in self.members]
        methods = " and ".join(dict.fromkeys(str(config.arch.post) for config in configs))
        keys = [(config.sensor, config.arch.post) for config in configs]
        return super().settings() | {
            "post_processing": f"{methods}, mean of {len(configs)} models",
            "members": digest(repr(keys).encode())[:16],
        }

    def __str__(self) -> str:
        return f"{len(self.members)} models, {self.members[0]}"
