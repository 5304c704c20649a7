"""What a network may declare, be given and return."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rangeseg import Traits, UserError, evaluate, train
from rangeseg.modules.configure import configure
from rangeseg.modules.networks import NETWORKS, build_network
from rangeseg.modules.networks.outputs import CheckedNetwork
from rangeseg.modules.user_code import UserCode
from tests.helpers import TINY, TINY_IMAGE, history, same_weights


def built(factory, *settings, arch="res"):
    code = UserCode.load("--network", factory)
    return build_network(configure(arch, "semantic-kitti", settings, network=code), code)


def test_args_arrive_with_the_types_that_were_meant(tmp_path):
    (tmp_path / "arch.yaml").write_text(
        "network:\n  args: {rate: 1e-4, depth: 010, bias: No, name: '7', sizes: [1, .5], act: relu}"
    )
    given = {}

    def factory(in_channels, classes, **args):
        given.update(args)
        return nn.Identity()

    built(factory, "network.args.extra={deep: null}", arch=tmp_path / "arch.yaml")
    wanted = dict(rate=1e-4, depth=10, bias=False, name="7", sizes=[1, 0.5], act="relu")
    assert repr(given) == repr(wanted | {"extra": {"deep": None}})


@pytest.mark.parametrize(
    ("settings", "message"),
    [(["network.args={width: 2, wdth: 3}"], "unexpected.*'wdth'"), ([], "missing.*'width'")],
)
def test_args_that_do_not_suit_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        built(lambda in_channels, classes, width: nn.Identity(), *settings)
    with pytest.raises(UserError, match=r"network\.args do not suit the network res"):
        build_network(configure("res", "semantic-kitti", ["network.args.width=2"]))


LOGITS, LOSS = torch.zeros(2, 3, 4, 8), torch.zeros((), requires_grad=True)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "none .a NoneType"),
        (LOGITS[:, :2], r"\(2, 2, 4, 8\), not \(2, 3, 4, 8\)"),
        (LOGITS[..., ::2], r"\(2, 3, 4, 4\), not"),
        ((LOGITS, torch.zeros(2, 32, 4, 8)), "further output of shape .2, 32, 4, 8"),
        ((LOGITS, torch.zeros(2, 3)), "further output"),
        ({"logits": LOGITS, "aux": [LOGITS, "text"]}, "further output"),
        ({"out": LOGITS}, "the keys .'out'"),
        ({"logits": LOGITS, "features": LOGITS}, "return it in `losses`"),
        ({"logits": LOGITS, "losses": LOSS}, "must map names"),
        ({"logits": LOGITS, "losses": {"a": 1.0}}, "loss 'a'"),
        ({"logits": LOGITS, "losses": {"a": LOSS.detach()}}, "has a gradient"),
        ({"logits": LOGITS, "losses": {"a": LOSS.expand(2)}}, "one value"),
    ],
)
def test_every_output_is_checked(result, message):
    network = CheckedNetwork(lambda images: result, Traits(), 3, aux=True)
    with pytest.raises(UserError, match=message):
        network(torch.zeros(2, 5, 4, 8), torch.zeros(2, 4, 8))


@pytest.mark.parametrize("size", [(8, 16), (8, 50), (13, 16), (5, 7), (20, 9)])
@pytest.mark.parametrize("training", [False, True])
def test_windows_give_a_pixelwise_network_its_plain_result(size, training):
    torch.manual_seed(0)
    plain, images = nn.Conv2d(5, 3, 1), torch.randn(2, 5, *size)
    classes, seen = (images[:, 0] > 0).long(), []

    def fixed(windows, targets=None):
        assert windows.shape[2:] == (8, 16) and windows.is_contiguous()
        if targets is not None:  # they must be cut as the images are
            seen.append(torch.equal(targets == 1, windows[:, 0] > 0))
            seen.append(torch.equal(targets == -100, windows[:, 0] == 0))
        return [plain(windows), plain(windows).mean((2, 3), keepdim=True)]

    network = CheckedNetwork(fixed, Traits(input_size=(8, 16), targets=True), 3, aux=True)
    logits, aux = network(images, classes if training else None).heads
    torch.testing.assert_close(logits, plain(images))
    assert aux.shape[:2] == (2, 3) and seen == [True, True] * training


class Fixed(nn.Module):
    """It flattens its input, as a transformer with a position embedding does."""

    def __init__(self, in_channels, classes):
        super().__init__()
        self.classes, self.linear = classes, nn.Linear(in_channels * 16 * 16, classes * 16 * 16)

    def forward(self, images):
        return self.linear(images.view(len(images), -1)).view(-1, self.classes, 16, 16)


@pytest.mark.slow
def test_a_fixed_size_is_refused_until_it_is_declared(streets, tmp_path, monkeypatch):
    options = dict(logs=tmp_path, name="a", overrides=[*TINY_IMAGE, "train.crop=0.25"])
    with pytest.raises(UserError, match=r"whole image.*input_size"):
        train("res", streets, network=Fixed, **options)
    assert not (tmp_path / "a").exists()
    monkeypatch.setattr(Fixed, "traits", Traits(input_size=(16, 16)), raising=False)
    run = train("res", streets, network=Fixed, **options).folder
    assert evaluate(run, network=Fixed)["miou"] == history(run)[-1]["valid_iou"] > 0


@pytest.mark.slow
def test_a_networks_own_cross_entropy_trains_as_the_built_in_term(streets, tmp_path):
    class Net(nn.Conv2d):
        traits = Traits(targets=True, coordinates=True)

        def __init__(self, in_channels, classes, weight):
            assert in_channels == 5 + 3
            super().__init__(in_channels, classes, 1)
            self.factor = weight

        def forward(self, images, targets=None):
            logits = super().forward(images)
            assert (targets is not None) == self.training
            losses = (
                {"mine": self.factor * F.cross_entropy(logits, targets)} if self.training else {}
            )
            return {"logits": logits, "losses": losses}

    rows = []
    for weight in (0, 2):  # with so large an epsilon, all classes weigh the same
        settings = [f"network.args.weight={weight}", f"loss.terms={{cross_entropy: {3 - weight}}}"]
        overrides = [*TINY_IMAGE, "loss.weight_epsilon=1e6", *settings]
        run = train(
            "res", streets, logs=tmp_path, name=str(weight), overrides=overrides, network=Net
        )
        rows += run.history
    assert rows[0]["train_loss"] == pytest.approx(rows[1]["train_loss"], rel=1e-4)
    assert rows[1]["train_loss_mine"] == pytest.approx(
        2 * rows[1]["train_loss_cross_entropy"], 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "name"), [("small", "voxel_unet"), ("res", "res")])
def test_a_built_in_network_trains_alike_as_a_users(streets, tmp_path, preset, name):
    options = dict(logs=tmp_path, overrides=[*TINY, "train.epoch_steps=3"])
    built_in = train(preset, streets, name="a", **options).folder
    as_users = train(preset, streets, name="b", network=NETWORKS[name], **options).folder
    assert same_weights(built_in, as_users)
