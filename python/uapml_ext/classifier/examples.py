"""Labelled features, with the statistics that the head and the familiarity both start from."""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from uapml_ext.classifier.encoder import Features
from uapml_ext.data.image_set import Indices

# Enough to estimate one scale, or a mean and a deviation, to within a few per cent.
_MOST_CHECKS = 256


class Examples(NamedTuple):
    features: Features  # [N, H], of unit length, class after class
    labels: Indices  # [N]
    counts: Indices  # [C]
    means: Features  # [C, H]
    variance: float  # within a class, summed over the features; 0 if no class has two examples
    checks: Indices  # the examples to leave out in turn, each from a class that has another

    @classmethod
    def of(cls, features: Features, labels: Indices) -> Self:
        order = labels.argsort(kind="stable")
        features, labels, counts = unit(features[order]), labels[order], np.bincount(labels)
        sums = torch.zeros(len(counts), features.shape[1], dtype=torch.float32, device="cpu")
        sums.index_add_(0, torch.from_numpy(labels), torch.from_numpy(features))
        means = sums.numpy() / counts[:, None].astype(np.float32)
        scatter = max(float(np.vdot(features, features) - counts @ squares(means)), 0.0)
        checks = np.flatnonzero(counts[labels] > 1)
        if len(checks) > _MOST_CHECKS:
            checks = checks[np.arange(_MOST_CHECKS) * len(checks) // _MOST_CHECKS]
        variance = scatter / (len(labels) - len(counts)) if len(checks) else 0.0
        return cls(features, labels, counts, means, variance, checks)

    def excess_noise(self) -> NDArray[np.float64]:
        """How much more sampling noise adds to each class's squared mean than to the average's."""
        noise = self.variance / self.counts
        return noise - noise.sum() / len(noise)


def unit(rows: Features) -> Features:
    """Rows of length 1, or 0."""
    # Squares in single precision would overflow, or vanish, long before the values do.
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    return rows / lengths.clip(1e-37, 1e38).astype(np.float32)[:, None]


def squares(rows: Features) -> NDArray[np.float32]:
    return np.einsum("ij,ij->i", rows, rows)


def dots(first: NDArray[np.floating], second: NDArray[np.floating]) -> NDArray[np.float32]:
    """`first @ second.T`, on torch's threads: numpy's would fight them for the cores."""
    return torch.from_numpy(first).mm(torch.from_numpy(second).T).numpy()
