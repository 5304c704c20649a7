"""An honest score of the labels, from the user's answers for points that are drawn at random.

Clicks lie on the hard places and all else is model-made, so neither can score anything. The learner
never sees an answer.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.common.text import counted
from rangeseg.dataset.layouts.splitting import HELD_OUT
from rangeseg.modules.labelling.clicks.learner import NO_CLASS
from rangeseg.modules.labelling.clicks.session import Session

# An interval of so many deviations to either side holds the truth 19 times in 20.
DEVIATIONS = 1.96


class Question(NamedTuple):
    """A point of the open tile, whose class the user is asked for."""

    number: int  # of the answers before it in that tile
    frame: int
    point: int
    xyz: list[float]  # in the tile's coordinates


def next_question(session: Session) -> Question:
    """Draw a random return of a random frame of the open tile. It stays until it is answered."""
    tiled, number = session.tiled, len(session.answers().get(session.number, ()))
    rng = np.random.default_rng([session.journal.seed, session.number, number])
    for frame in rng.permutation(tiled.tiles[session.number]).tolist():
        cloud = tiled.drive.reader.cloud(tiled.drive.refs[frame], labelled=False)
        if len(slots := np.flatnonzero(cloud.valid.numpy())):
            place = rng.integers(len(slots))
            xyz = tiled.placed(frame, cloud)[:, place].tolist()
            return Question(number, frame, int(slots[place]), xyz)
    raise UserError("this tile has no points to ask about.")


class Tally(NamedTuple):
    """How many of one tile's answers can be scored, and with how many the labels agree."""

    frames: int
    scored: int
    right: int

    @classmethod
    def of(cls, session: Session) -> "Tally":
        """Compare the open tile's labels with its answers, but for those of an ignored class."""
        classes, scored, right = np.append(session.labels.classes, NO_CLASS), 0, 0
        for answer in session.actions("answer"):
            if answer.id is not None and answer.id not in session.classes.ignored_ids:
                scored += 1
                right += int(
                    classes[session.voxels_of(answer)[0]] == session.class_of_id[answer.id]
                )
        return cls(len(session.tiled.tiles[session.number]), scored, right)


def accuracy(tallies: Sequence[Tally]) -> tuple[float, float, float]:
    """Return the share of right labels, and the ends of its 95% interval (Wilson 1927).

    Each tile counts by its frames. If the tiles have unequal shares of the answers, that widens the
    interval through Kish's effective number of answers.
    """
    frames, scored, right = np.array([tally for tally in tallies if tally.scored], float).T
    weights = frames / frames.sum()
    share, count = weights @ (right / scored), 1 / (weights**2 / scored).sum()
    pull = DEVIATIONS**2 / count
    middle, half = share + pull / 2, np.sqrt(pull * share * max(1 - share, 0) + pull**2 / 4)
    return float(share), float(middle - half) / (1 + pull), float(middle + half) / (1 + pull)


def on_accuracy(tallies: Sequence[Tally]) -> str:
    """Return a sentence on the labels' accuracy, or an empty one without any answer."""
    if not (scored := sum(tally.scored for tally in tallies)):
        return ""
    share, least, most = accuracy(tallies)
    return (
        f"{share:.1%} of the labels are right (95% interval: {least:.1%} to {most:.1%}), by "
        f"{counted(scored, 'random point')}"
    )


def held_out(session: Session) -> range:
    """Return the frames on which a model is validated: the last of the first tile with answers."""
    for number in session.answers():
        frames = session.tiled.tiles[number]
        return frames[-max(1, round(len(frames) * HELD_OUT)) :]
    return range(0)
