"""Each term against its formula, and each fast kernel against the plain form beside it."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import baseline
from rangeseg import UserError
from rangeseg.dataset.classes import ClassMap
from rangeseg.modules.losses import TERMS, Criterion, boundary, lovasz
from rangeseg.modules.losses.user_terms import with_user_terms
from tests.formulas import plain_lovasz
from tests.helpers import kitti, kitti_classes

seeds = st.integers(0, 10_000)
WEIGHTS = torch.tensor([0, 1, 2, 0.5, 3, 1])  # class 0 is ignored


def random_problem(seed, sharpness):
    """Logits of 6 classes, and targets of the first 4."""
    torch.manual_seed(seed)
    targets = torch.randint(0, 4, (2, 3, 4)).repeat_interleave(2, 1).repeat_interleave(3, 2)
    logits = torch.randn(2, 6, 6, 12) + sharpness * F.one_hot(targets, 6).permute(0, 3, 1, 2)
    return logits.requires_grad_(), targets


def value_of(name, logits, targets, class_weights):
    extras = {"probabilities": logits.softmax(1)} if name == "dice" else {}
    return TERMS[name](logits, targets, class_weights, **extras)


def assert_same(found, wanted, source):
    """In value and in gradient. The factor shows that a kernel heeds the gradient from above."""
    torch.testing.assert_close(found, wanted)
    grads = [torch.autograd.grad(2 * y, source, retain_graph=True) for y in (found, wanted)]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("kernel", [lovasz.lovasz_at_once, lovasz.LovaszByClass.apply])
@given(seeds, st.sampled_from([0, 2, 6]), st.integers(0, 3))
def test_lovasz(kernel, seed, sharpness, ignored):
    logits, targets = random_problem(seed, sharpness)
    probabilities = logits.softmax(1)
    labels = targets.masked_fill(targets == ignored, lovasz.UNSCORED)
    plain = plain_lovasz(probabilities, labels)
    assert_same(kernel(probabilities, labels), plain, probabilities)
    torch.testing.assert_close(plain, baseline.lovasz(probabilities, targets, ignored))


def test_the_worked_example_of_lovasz():
    own = torch.tensor([0.9, 1 - 0.7, 0.4, 1 - 0.2])
    ranking = lovasz._rank_errors(own.numpy(), (torch.arange(4) % 2 == 1).numpy(), [])
    assert abs(ranking.grad).tolist() == pytest.approx([1 / 3, 1 / 3, 1 / 12, 1 / 4])


@given(seeds, st.sampled_from([0, 3]), st.booleans())
def test_boundary(seed, sharpness, ties):
    logits, targets = random_problem(seed, sharpness)
    assert_same(
        boundary.boundary(logits, targets, logits.softmax(1)),
        boundary.plain_boundary(logits.softmax(1), targets),
        logits,
    )
    probabilities = logits.softmax(1).detach()
    if ties:
        probabilities = (probabilities * 8).round() / 8
    probabilities.requires_grad_()
    found = 1 - boundary.boundary_scores(probabilities, targets).mean(0).sum() / 6
    assert_same(found, baseline.boundary(probabilities, targets), probabilities)


@given(seeds)
def test_the_pixelwise_terms_and_dice(seed):
    logits, targets = random_problem(seed, 1)
    counted = targets != 0
    p = logits.softmax(1).permute(0, 2, 3, 1)[counted]
    truth = F.one_hot(targets[counted], 6)
    p_true, weights = (p * truth).sum(1), WEIGHTS[targets[counted]]
    present = truth.any(0).bool()
    formulas = {
        "cross_entropy": F.cross_entropy(logits, targets, WEIGHTS),
        "focal": -((1 - p_true) ** 2 * p_true.log()) @ weights / weights.sum(),
        "label_smoothing": -p[:, 1:].log().mean(1) @ weights / weights.sum(),
        "dice": (1 - 2 * (p * truth).sum(0) / (p + truth).sum(0))[present].mean(),
    }
    for name, wanted in formulas.items():
        assert_same(value_of(name, logits, targets, WEIGHTS), wanted, logits)


def test_a_mix_of_two_terms_is_torchs_label_smoothing():
    logits, targets = random_problem(0, 1)
    even = torch.ones(6)
    found = 0.9 * TERMS["cross_entropy"](logits, targets, even)
    found = found + 0.1 * TERMS["label_smoothing"](logits, targets, even)
    assert_same(found, F.cross_entropy(logits, targets, label_smoothing=0.1), logits)


@pytest.mark.parametrize("name", TERMS)
@pytest.mark.parametrize("ignore", ["{}", "{0: false}"])
def test_every_term_is_finite_on_an_empty_image_and_on_certainty(name, ignore):
    config = kitti(f"loss.terms={{{name}: 1}}", f"learning_ignore={ignore}")
    classes = ClassMap(config.data)
    criterion = Criterion(config.arch.loss, classes)
    logits = (200 * torch.randn(1, 20, 8, 8)).requires_grad_()
    for targets in (torch.full((1, 8, 8), classes.void), logits.argmax(1), logits.argmin(1)):
        total = criterion([logits], targets).total
        assert total.isfinite() and torch.autograd.grad(total, logits)[0].isfinite().all()


def test_the_total_weighs_terms_and_auxiliary_heads():
    config = kitti("loss.terms={dice: 2, focal: 0.5, lovasz: 0}", "loss.aux_weight=0.25")
    criterion = Criterion(config.arch.loss, kitti_classes())
    heads, targets = torch.randn(3, 1, 20, 8, 8), torch.randint(20, (1, 8, 8))
    terms = [
        sum(
            share * value_of(name, head, targets, criterion.class_weights)
            for head, share in zip(heads, (1, 0.25, 0.25), strict=True)
        )
        for name in ("dice", "focal")
    ]
    loss = criterion(list(heads), targets)
    torch.testing.assert_close(loss.terms, torch.stack(terms))
    torch.testing.assert_close(loss.total, 2 * terms[0] + 0.5 * terms[1])


def test_pixels_of_no_class_add_nothing_to_cross_entropy_or_lovasz():
    """A data set may ignore no class, and then empty pixels have the extra value."""
    config = kitti("learning_ignore={0: false}")
    criterion = Criterion(config.arch.loss, ClassMap(config.data))
    torch.manual_seed(0)
    logits, targets = torch.randn(1, 20, 8, 8, requires_grad=True), torch.randint(17, 21, (1, 8, 8))
    p = logits.softmax(1)
    padded = F.pad(p, (0, 0, 0, 0, 0, 1))  # a 21st class that is never predicted
    plain = F.nll_loss(p.log(), targets, criterion.class_weights, ignore_index=20)
    plain = plain + 1.5 * baseline.lovasz(p, targets, 20)
    plain = plain + (21 * baseline.boundary(padded, targets) - 1) / 20
    assert_same(criterion([logits], targets).total, plain, logits)


def test_a_table_replaces_the_default_and_a_dotted_key_edits_it():
    def losses(*settings):
        return with_user_terms(kitti(*settings), []).arch.loss.terms

    assert losses() == {"cross_entropy": 1, "lovasz": 1.5, "boundary": 1}
    assert losses("loss.terms={Cross-Entropy: 1e-1}") == {"cross_entropy": 0.1}
    edited = losses("loss.terms.lovasz=0", "loss.terms.dice=2")
    assert edited == {"cross_entropy": 1, "lovasz": 0, "boundary": 1, "dice": 2}
    for table, message in (
        ("{lovaz: 1}", "Did you mean 'lovasz'"),
        ("{dice: 0}", "weight above 0"),
        ("{}", "weight above 0"),
        ("{dice: -1}", "loss.terms.dice"),
        ("{dice: 1, Dice: 2}", "same term"),
    ):
        with pytest.raises(UserError, match=message):
            losses(f"loss.terms={table}")
