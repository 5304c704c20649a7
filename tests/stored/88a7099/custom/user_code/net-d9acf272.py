import torch


def Net(in_channels, classes):
    return torch.nn.Conv2d(in_channels, classes, 1)


def squares(logits, targets):
    return logits.square().mean()
