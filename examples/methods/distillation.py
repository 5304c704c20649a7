"""Distillation (Hinton et al. 2015): a small student learns the soft answers of a stored model.

    rangeseg train -c small -d DATA --network examples/methods/distillation.py:Student \
        --set network.args.teacher=logs/large
"""

import torch.nn.functional as F
from torch import Tensor, nn

from rangeseg import Traits, load_network


def block(inputs: int, outputs: int, dilation: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=dilation, dilation=dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Student(nn.Module):
    """Four dilated convolutions, and a loss on the distance from the teacher's probabilities."""

    # The coordinates are for the teacher, which may have voxels.
    traits = Traits(coordinates=True, keys=("sensor",))

    def __init__(
        self,
        in_channels: int,
        classes: int,
        sensor: object,
        teacher: str,
        width: int = 32,
        temperature: float = 2,
        weight: float = 1,
    ) -> None:
        super().__init__()
        self.sensor, self.teacher_path = sensor, teacher
        self.temperature, self.weight = temperature, weight
        self.encoder = nn.Sequential(
            block(in_channels - 3, width, 1), *(block(width, width, step) for step in (2, 4, 8))
        )
        self.semantic_output = nn.Conv2d(width, classes, 1)
        # A plain list keeps the teacher out of the checkpoints, and prediction never loads it.
        self.teachers: list[nn.Module] = []

    def forward(self, images: Tensor) -> dict[str, object]:
        """Return the logits (B, classes, H, W) of (B, channels, H, W), and in training the loss."""
        logits = self.semantic_output(self.encoder(images[:, :-3]))
        if not self.training:
            return {"logits": logits}
        if not self.teachers:
            self.teachers.append(load_network(self.teacher_path, self.sensor).to(images.device))
        student, teacher = (
            (head.float() / self.temperature).log_softmax(1)
            for head in (logits, self.teachers[0](images))
        )
        # Every pixel that has a point counts, whether or not it has a label.
        occupied = images.ne(0).any(1)
        divergence = F.kl_div(student, teacher, reduction="none", log_target=True).sum(1)
        loss = (divergence * occupied).sum() / occupied.sum().clamp(min=1)
        return {
            "logits": logits,
            "losses": {"distillation": self.weight * self.temperature**2 * loss},
        }
