"""How well a classifier does on its own images, each judged by a fit that has not seen it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from uapml_ext.data.image_set import Indices

_FOLDS = 5
_Z = 1.96
_FEWEST_DOUBTFUL, _MOST_DOUBTFUL = 12, 96


class Confusion(NamedTuple):
    label: Any
    taken_for: Any
    images: int


class Doubt(NamedTuple):
    number: int  # the image's position among those given to `fit`
    name: str
    label: Any
    probability: float  # of its own label
    predicted: Any


@dataclass(frozen=True)
class Report:
    """The result of `FewShotClassifier.cross_validate`."""

    accuracy: float
    interval: tuple[float, float]  # Wilson's, at 95%
    images: int  # that were held out
    folds: int
    unchecked: tuple[Any, ...]  # classes of one image, which cannot be held out
    confusions: tuple[Confusion, ...]  # most frequent first
    doubtful: tuple[Doubt, ...]  # the mistakes, then the least sure of the rest


def folds(labels: Indices) -> Iterator[NDArray[np.bool_]]:
    """Masks of the examples to hold out. None takes all of a class."""
    order = labels.argsort(kind="stable")
    order = order[np.bincount(labels)[labels[order]] > 1]
    # Dealt out like cards, so that each class is spread evenly and the folds are of one size.
    for fold in range(min(_FOLDS, len(order))):
        held = np.zeros(len(labels), bool)
        held[order[fold::_FOLDS]] = True
        yield held


def cross_validated(
    probabilities: Callable[[NDArray[np.bool_]], Iterator[NDArray[np.float64]]],
    labels: Indices,
    numbers: Indices,
    classes: Sequence[Any],
    name: Callable[[int], str],
) -> Report | None:
    """`probabilities` fits without the examples of a mask, and classifies them."""
    masks = list(folds(labels))
    if not masks:
        return None
    doubts = []
    for held in masks:
        rows = zip(numbers[held].tolist(), labels[held].tolist(), probabilities(held), strict=True)
        for number, own, row in rows:
            best = int(row.argmax())
            doubts.append(Doubt(number, name(number), classes[own], float(row[own]), classes[best]))
    doubts.sort(key=lambda doubt: (doubt.label == doubt.predicted, doubt.probability))
    mistakes = Counter((d.label, d.predicted) for d in doubts if d.label != d.predicted)
    accuracy = 1 - mistakes.total() / len(doubts)
    return Report(
        accuracy,
        _wilson(accuracy, len(doubts)),
        len(doubts),
        len(masks),
        tuple(classes[c] for c in np.flatnonzero(np.bincount(labels) == 1).tolist()),
        tuple(Confusion(*pair, count) for pair, count in mistakes.most_common()),
        tuple(doubts[: min(max(mistakes.total(), _FEWEST_DOUBTFUL), _MOST_DOUBTFUL)]),
    )


def _wilson(share: float, count: int) -> tuple[float, float]:
    weight = _Z**2 / count
    half = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    low, high = ((share + weight / 2 + sign * half) / (1 + weight) for sign in (-1, 1))
    return max(low, 0.0), min(high, 1.0)
