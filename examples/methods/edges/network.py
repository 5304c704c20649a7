from torch import Tensor, nn

from rangeseg import Traits

from .loss import edge_loss


def block(inputs: int, outputs: int, dilation: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=dilation, dilation=dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class EdgeNet(nn.Module):
    """An encoder with two heads. The edges that one finds are an input of the other."""

    traits = Traits(targets=True)

    def __init__(self, in_channels: int, classes: int, width: int = 32, weight: float = 2) -> None:
        super().__init__()
        self.weight = weight
        self.encoder = nn.Sequential(block(in_channels, width, 1), block(width, width, 2))
        self.edge_head = nn.Conv2d(width, 1, 3, padding=1)
        self.context = nn.Sequential(block(width, width, 4), block(width, width, 8))
        self.semantic_output = nn.Conv2d(width, classes, 1)

    def forward(self, images: Tensor, targets: Tensor | None = None) -> dict[str, object]:
        """Return the logits (B, classes, H, W), and given `targets` (B, H, W) the edges' loss."""
        features = self.encoder(images)
        edges = self.edge_head(features)
        # Context spreads along surfaces, and less across their edges.
        logits = self.semantic_output(features + self.context(features * (1 - edges.sigmoid())))
        if targets is None:
            return {"logits": logits}
        loss = self.weight * edge_loss(edges[:, 0], targets)
        return {"logits": logits, "losses": {"edges": loss}}
