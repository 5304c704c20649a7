"""Each rule of modules/drive, on a few boxes that stand on flat ground."""

from types import SimpleNamespace

import numpy as np
import pytest

from rangeseg.modules.drive.carrying import (
    HEIGHT_BANDS,
    NEAREST_WEIGHT,
    LabelledFrame,
    Source,
    carried,
)
from rangeseg.modules.drive.frame import Frame
from rangeseg.modules.drive.fusion import Ballot
from rangeseg.modules.drive.propagation import decide, sources_for
from rangeseg.modules.drive.quality import (
    CARRIED,
    MODEL,
    NOTHING,
    Decision,
    Quality,
    worth_labelling,
)
from rangeseg.modules.drive.tracking import Followed, View, follow

ROAD, CAR, PERSON, BUSH, COUNT = range(5)
FLOOR, HERE, NOTHING_MOVES = -1.7, np.eye(4), Followed({}, {})
EVEN = np.zeros((len(HEIGHT_BANDS) + 1, COUNT))


def board(y, width=0.4, top=1.7, x=8.1, bottom=0.25, step=0.1):
    """The points (3, n) of an upright board that faces the sensor, from `y` to the left."""
    y, z = np.mgrid[y + step / 2 : y + width : step, bottom:top:step].reshape(2, -1)
    return np.stack([np.full_like(y, x), y, z + FLOOR])


def ground(near=6, far=10, side=12, height=0.0):
    x, y = np.mgrid[near + 0.1 : far : 0.2, 0.1 - side : side : 0.2].reshape(2, -1)
    return np.stack([x, y, np.full_like(x, FLOOR + height)])


def scene(*parts):
    """A frame of these points, and for each of its slots the number of its part."""
    xyz = np.hstack(parts).astype(np.float32)
    part_of = np.arange(len(parts)).repeat([part.shape[1] for part in parts])
    return Frame.of(xyz, np.ones(len(part_of), bool)), part_of


def voxels(frame, part_of, part):
    return np.unique(frame.voxel_of[part_of == part])


def test_a_frame_measures_what_stands_on_its_ground():
    frame, part_of = scene(ground(), board(0), board(2, width=4, top=3))
    objects = frame.objects
    assert frame.ground[frame.voxel_of].tolist() == (part_of == 0).tolist()
    assert np.allclose(objects.lengths, [0.4, 4], atol=0.25)
    assert np.allclose(objects.tops, [1.7, 3], atol=0.2)
    assert np.allclose(objects.centres[1], [0.2, 4], atol=0.1)


def ballot(parts, classes, confidence=0.8):
    frame, part_of = scene(*parts)
    sure = np.full(len(part_of), confidence, np.float32)
    return Ballot.of(frame, HERE, np.array(classes)[part_of], sure, COUNT), part_of


def fused(parts, classes, *others):
    """The mean probabilities (parts, C) of one frame's parts, among the other ballots."""
    mine, part_of = ballot(parts, classes)
    probabilities = mine.probabilities(sum((other.tally for other, _ in others), mine.tally))
    return np.array([probabilities[voxels(mine.frame, part_of, i)].mean(0) for i in set(part_of)])


def test_two_frames_outvote_a_third_and_the_doubt_stays():
    parts = ground(), board(0)
    shares = fused(parts, [ROAD, BUSH], *[ballot(parts, [ROAD, CAR])] * 2)
    assert shares[1].argmax() == CAR and np.allclose(shares.sum(1), 0.8, atol=1e-3)


def test_votes_reach_across_the_border_of_one_grid():
    beside = ballot([ground(), board(-0.2, 0.2, top=3)], [ROAD, CAR])
    assert fused([ground(), board(0, 0.2, top=3)], [ROAD, BUSH], beside)[1, CAR] > 0.1


def test_the_least_sure_vote_still_counts():
    doubtful, _ = ballot([ground()], [CAR], confidence=1e-9)
    assert (doubtful.probabilities(doubtful.tally).argmax(1) == CAR).all()


def test_a_dense_scan_has_no_more_votes_than_a_sparse_one():
    dense = ballot([ground(), board(0, step=0.02)], [ROAD, BUSH])
    sparse = ground(), board(0)
    assert fused(sparse, [ROAD, CAR], dense, ballot(sparse, [ROAD, CAR]))[1].argmax() == CAR


def test_the_road_of_other_frames_does_not_outvote_who_stands_on_it():
    # At the height 0, the flattened ground lies in the same cubes as what stands on it.
    raised = [part - [[0], [0], [FLOOR - 0.01]] for part in (ground(), board(0, top=0.45))]
    assert fused(raised, [ROAD, PERSON], *[ballot(raised[:1], [ROAD])] * 5)[1, ROAD] == 0


def test_a_kerb_votes_apart_from_the_road_below_it():
    kerb = ground(height=0.18)
    assert fused([kerb], [BUSH], *[ballot([ground()], [ROAD])] * 3)[0].argmax() == BUSH


@pytest.mark.parametrize(("top", "shares_votes"), [(1.7, True), (3, False)])
def test_only_a_small_object_shares_its_votes(top, shares_votes):
    parts = ground(), board(0, 2, top), board(2, 2, top), board(4, 1, top)
    assert (fused(parts, [ROAD, CAR, CAR, BUSH])[1, BUSH] > 0.03) == shares_votes


def test_a_class_counts_for_more_in_objects_of_its_usual_size():
    parts = ground(), board(-3), board(2, width=8)
    slight_majority = [ballot(parts, [ROAD, name, BUSH]) for name in (PERSON, BUSH, BUSH, BUSH)]
    assert fused(parts, [ROAD, PERSON, BUSH], *slight_majority)[1].argmax() == PERSON


def labelled(parts, classes):
    """Frame 0, with a class or None for each of its parts."""
    frame, part_of = scene(*parts)
    known = np.array([index is not None for index in classes])[part_of]
    truth = np.array([index or 0 for index in classes])[part_of]
    return LabelledFrame(0, frame, frame.shares(truth, COUNT, known)), part_of


def carried_to(parts, source, followed=NOTHING_MOVES, number=1):
    """The mean weights (parts, C) that a labelled frame gives another frame's parts."""
    frame, part_of = scene(*parts)
    weights = carried(number, frame, [Source(source[0], HERE, followed)], COUNT)
    return np.array([weights[voxels(frame, part_of, i)].mean(0) for i in set(part_of)])


def test_a_label_fades_with_the_distance_but_less_far_from_the_sensor():
    def weight(x, gap):
        source = labelled([ground(x, x + 0.2, 1)], [ROAD])
        return carried_to([ground(x + gap, x + gap + 0.2, 1)], source)[0, ROAD]

    assert weight(6, 0) == pytest.approx(NEAREST_WEIGHT, rel=1e-3)
    assert weight(6, 0.4) > 4 * weight(6, 1.2) > 0 == weight(6, 5)
    assert weight(60, 1.2) > 2 * weight(6, 1.2)


def test_no_label_is_made_up_where_the_user_has_left_none():
    parts = ground(6, 7), ground(7, 7.2), ground(7.2, 8)
    weights = carried_to(parts, labelled(parts, [ROAD, None, None]))[:, ROAD]
    assert weights[0] > 5 and weights[1] < 1


@pytest.mark.parametrize(
    ("stroke", "classes", "top", "spreads"),
    [
        (0.4, [CAR, CAR], 1.7, True),
        (0.2, [CAR, None], 1.7, False),  # a twentieth of it
        (0.4, [CAR, BUSH], 1.7, False),
        (0.4, [CAR, CAR], 6, False),  # a house is no single object
    ],
)
def test_a_stroke_of_one_class_spreads_over_its_object(stroke, classes, top, spreads):
    strokes = board(0, stroke, top), board(stroke, stroke, top)
    rest = board(2 * stroke, 4 - 2 * stroke, top)
    source, part_of = labelled([ground(), *strokes, rest], [ROAD, *classes, None])
    assert source.shares[voxels(source.frame, part_of, 3)].any() == spreads


def test_a_label_reaches_the_part_of_its_object_that_was_not_seen():
    source = labelled([ground(side=1), board(0, 2)], [None, CAR])
    assert carried_to([ground(), board(0, 7), board(7, 1)], source)[2, CAR] > 0.5


def test_a_label_leaves_with_its_object_and_arrives_with_it():
    source = labelled([ground(), board(0)], [None, PERSON])
    followed = Followed(departures={0: 2}, arrivals={2: {0: 1}})
    parts = ground(), board(0), board(6)
    before, after = (carried_to(parts, source, followed, number)[1:, PERSON] for number in (1, 2))
    assert before[0] > 5 > before[1] and after[1] > 5 > after[0]


def followed_through(*frames):
    """Follow boards before a wall. Return the departures, and the y of each arrival by frame."""
    wall = board(-16, 32, 6, x=12.1, bottom=-1)[:, ::3]
    wall = wall[:, wall[2] > FLOOR]
    views = [View(i, scene(ground(), wall, *boards)[0], HERE) for i, boards in enumerate(frames)]
    followed = follow(views[0], views[1:])
    return [*followed.departures.values()], {
        number: round(views[number].centres[1, index])
        for number, arrivals in followed.arrivals.items()
        for index in arrivals.values()
    }


def test_an_object_that_stands_neither_leaves_nor_arrives():
    assert followed_through([board(0)], [board(0)], [board(0)]) == ([], {})


def test_an_object_that_leaps_is_known_by_its_size():
    decoys = board(-1.2, top=0.6), board(-6, width=4)
    assert followed_through([board(0)], [board(1.8), *decoys]) == ([1], {1: 2})


def test_an_object_is_sought_where_its_speed_takes_it_and_is_not_found_far_away():
    frames = [board(-2)], [board(-0.2)], [board(-1.2), board(1.6)], [board(8)], [board(3.4)]
    assert followed_through(*frames) == ([1], {1: 0, 2: 2})


def test_an_object_that_creeps_is_followed_by_its_overlap():
    departures, arrivals = followed_through(*([board(0.2 * i, width=0.8)] for i in range(9)))
    assert departures[0] > 1 and arrivals[8] == 2


def test_neither_a_speck_nor_what_is_taller_than_a_lorry_is_followed():
    assert followed_through([board(0, 0.2, top=0.4)], [board(1.2, 0.2, top=0.4)]) == ([], {})
    assert followed_through([board(0, top=5)], [board(1.8, top=5)]) == ([], {})


def decided(from_labels, from_model=(), by_height=EVEN):
    """The class, the confidence and the origin of the top voxel of a board."""
    frame, _ = scene(ground(side=1), board(0))
    weights = (np.tile(np.float32(values), (len(frame), 1)) for values in (from_labels, from_model))
    return [
        values[frame.heights.argmax()] for values in decide(frame, *weights, by_height, COUNT)[:3]
    ]


def test_a_class_counts_for_more_at_its_usual_height():
    by_height = EVEN.copy()
    by_height[0, ROAD] = by_height[2:7, PERSON] = 500
    assert decided([3, 0, 2, 0], [0] * COUNT)[0] == ROAD
    assert decided([3, 0, 2, 0], [0] * COUNT, by_height)[0] == PERSON


def test_carried_labels_beat_the_model_which_alone_is_never_sure():
    best, confidence, origin = decided([0, 0, 0, 0], [0, 1, 0])
    assert (best, origin) == (CAR, MODEL) and 0.8 < confidence < 0.9
    assert decided([0, 0, 0, 2], [0, 1, 0])[::2] == [BUSH, CARRIED]


def test_without_a_model_weak_evidence_gives_no_label():
    assert decided([0, 0.7, 0, 0]) == [COUNT, 0, NOTHING]
    assert decided([0, 0.8, 0, 0])[::2] == [CAR, CARRIED]


def test_labels_come_from_the_neighbours_on_the_path_and_from_verified_second_visits():
    travelled = 10.0 * np.arange(21)
    places = np.c_[100 - abs(travelled - 100), np.zeros((21, 2))]  # out and back
    drive = SimpleNamespace(segment=np.zeros(21), travelled=travelled, places=places)
    assert sources_for(drive, 2, dict.fromkeys([0, 1, 2, 5, 6], 1), lambda _: False) == [1, 5, 0]
    assert sources_for(drive, 2, {11: 1, 18: 1}, lambda _: False) == []
    assert sources_for(drive, 2, {11: 1, 18: 1}, lambda _: True) == [18]
    drive.segment[4:] = 1
    assert sources_for(drive, 2, {1: 1, 5: 1, 18: 1}, lambda _: True) == [1]


def one_label(confidence=0.6, origin=CARRIED, weight=2):
    return Decision(np.r_[CAR], np.r_[confidence], np.r_[origin], np.r_[weight])


def estimate(checked, origin=CARRIED, learnt=False):
    """The estimate for labels of confidence 0.6, after so many such points have all been right."""
    quality, (near, far) = Quality(1), (scene(np.full((3, 1), x))[0] for x in (1, 9))
    quality.note(0, far, one_label(origin=origin))
    quality.check(far, one_label(origin=origin), np.c_[0, checked], learnt=learnt)
    # Wrong labels of other kinds have no say, and nor has a range at which nothing is labelled.
    for other in (one_label(0.3, origin), one_label(0.6, origin, weight=9)):
        quality.check(far, other, np.c_[1e6, 0], learnt=False)
    quality.note(0, near, one_label(0.3, origin))
    quality.check(near, one_label(0.3, origin), np.c_[0, 0], learnt=False)
    return quality.accuracy(origin)


def test_the_estimate_goes_by_checked_points_of_like_confidence_and_else_by_the_confidence():
    assert estimate(0) == pytest.approx(0.69) and estimate(10**6) > 0.99


def test_a_model_is_only_half_believed_on_its_training_frames():
    assert estimate(10**6, MODEL, learnt=True) == pytest.approx((1 + 0.69) / 2, abs=0.01)
    assert estimate(10**6, CARRIED, learnt=True) > 0.99


def test_the_next_frames_to_label_lie_amid_the_most_doubt_and_apart():
    places, doubt = np.c_[10.0 * np.arange(30), np.zeros((30, 2))], np.full(30, 0.01)
    doubt[4:7], doubt[20:23], doubt[12] = 0.3, 0.5, 0
    assert worth_labelling(places, np.zeros(30), doubt, 2) == [21, 5]
    assert 12 not in worth_labelling(places, np.zeros(30), doubt, 30)
    # Frames of two segments settle nothing for each other, whatever their coordinates say.
    assert worth_labelling(0 * places[:2], np.arange(2), np.array([0.2, 0.3]), 2) == [1, 0]
