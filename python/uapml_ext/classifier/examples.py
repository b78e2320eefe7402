"""Labelled features, with the statistics that the head and the familiarity both start from."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from uapml_ext.classifier.algebra import class_sums, squares, unit
from uapml_ext.classifier.encoder import Features
from uapml_ext.data.image_set import Indices

# Enough to estimate one scale, or a mean and a deviation, to within about a tenth.
_MOST_CHECKS = 192
# Stands in for a squared length of zero, which identical examples have.
TINY = 1e-10


class Examples(NamedTuple):
    features: Features  # [N, H], of unit length
    labels: Indices  # [N]
    counts: Indices  # [C]
    means: Features  # [C, H]
    residuals: Features  # [N, H], each example less its class's mean
    scatter: float  # the sum of their squares
    order: Indices  # [N], the examples class after class
    checks: Indices  # the examples to leave out in turn, each from a class that has another

    @classmethod
    def of(cls, features: Features, labels: Indices) -> Self:
        features, counts, order = unit(features), np.bincount(labels), labels.argsort(kind="stable")
        means = class_sums(features, labels, len(counts))
        means /= counts[:, None].astype(np.float32)
        checks = order[counts[labels[order]] > 1]
        if len(checks) > _MOST_CHECKS:
            checks = checks[np.arange(_MOST_CHECKS) * len(checks) // _MOST_CHECKS]
        residuals = means[labels]
        np.subtract(features, residuals, out=residuals)
        scatter = float(squares(residuals).sum())
        return cls(features, labels, counts, means, residuals, scatter, order, checks)

    def excess_noise(self, variance: float) -> NDArray[np.float64]:
        """What sampling adds to each class's squared mean, less what it adds to the average's."""
        noise = variance / self.counts
        return noise - noise.sum() / len(noise)


def originals(features: Features, labels: Indices) -> Indices:
    """The examples that do not repeat an earlier one of their class.

    A copy that is left out is still there, so cross-validation would be perfect, and every new
    image would look strange.
    """
    if len(set(features[:, 0].tolist())) == len(labels):
        return np.arange(len(labels))
    first: dict[tuple[int, bytes], int] = {}
    for number, (label, row) in enumerate(zip(labels.tolist(), features, strict=True)):
        first.setdefault((label, row.tobytes()), number)
    return np.array(list(first.values()))


def evened(squared: NDArray[np.floating], excess: NDArray[np.float64]) -> NDArray[np.float64]:
    """The squared lengths that the means would have without their `excess` noise.

    It is taken off in proportion: a difference would leave nothing of a class that varies little.
    """
    squared = squared.clip(TINY)
    return squared / (1 + excess * (len(squared) / float(squared.sum()))).clip(0.5, 2)
