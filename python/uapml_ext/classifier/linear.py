"""The default head: a shrunk linear discriminant, adapted by `inner_step` and calibrated.

Its constants were chosen on validation classes; docs/classifier.md gives the equations.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uapml_ext.classifier.calibration import best_scale
from uapml_ext.classifier.encoder import Features
from uapml_ext.classifier.examples import Examples, dots, squares, unit
from uapml_ext.ops import inner_step

# Added to the within-class scatter, in units of an example's mean squared distance from the centre.
_SHRINKAGE = 1.3
# The distance rule has half the say at the square of this many examples a class.
_DISTANCE_HALF = 3.0
# Whitening removes some of a mean's noise, so less than all of it is corrected for.
_NOISE_SHARE = 0.9
# The logit of a typical class at its own mean, when the steps begin.
_START_LOGIT = 4.0
_STEPS, _RATE = 2, 3.0
# What calibration expects of the scale, with one example a class and with very many.
_GUESS_AT_ONE, _GUESS_AT_MANY = 3.5, 1.8
# Features that all point one way, as ReLUs' do, would otherwise get no confidence at one shot.
_LEAST_GAP = 0.3
_TINY = 1e-10


@dataclass
class LinearHead:
    weight: NDArray[np.float32]  # [C, H], on features of unit length less `centre`
    bias: NDArray[np.float32]  # [C]
    centre: NDArray[np.float32]  # [H]

    @classmethod
    def fit(cls, examples: Examples) -> Self:
        features, labels, counts, means, _, checks = examples
        ways, shots = len(counts), len(labels) / len(counts)
        centre = means.sum(0) / ways
        rows, means = features - centre, means - centre
        unit_square = float(np.vdot(rows, rows)) / len(rows) + _TINY
        whitened, held_out = _whiten(rows, means, examples, _SHRINKAGE * unit_square)

        # A small class's mean is noisier, hence longer, which would count against the class.
        excess = _NOISE_SHARE * examples.excess_noise()
        lengths = np.einsum("ij,ij->i", whitened, means)
        lengths = np.maximum(lengths - excess * (1 - 2 / ways), lengths / 4).clip(_TINY)
        typical = float(lengths.sum()) / ways
        # The cosine rule does better on few examples; the distance rule is right in the limit.
        distance = 1 / (1 + _DISTANCE_HALF / math.sqrt(shots))
        gains = ((1 - distance) * np.sqrt(typical / lengths) + distance) * (_START_LOGIT / typical)
        bias = excess / ways * gains - lengths * (distance * _START_LOGIT / 2 / typical)
        gains, bias = gains.astype(np.float32), bias.astype(np.float32)

        scale = _guess(unit_square, ways, shots)
        if len(checks):
            scale = best_scale(held_out * gains + bias, labels[checks], scale)

        # The steps see as many examples of each class, so that a large one gains nothing by it.
        chosen = np.arange(math.ceil(shots)) % counts[:, None] + (counts.cumsum() - counts)[:, None]
        size = math.sqrt(unit_square)
        adapted = inner_step(
            torch.from_numpy(rows[chosen.reshape(1, -1)] / size),
            torch.from_numpy(labels[chosen.reshape(1, -1)]),
            head_weight=torch.from_numpy(whitened * (size * gains[:, None])),
            head_bias=torch.from_numpy(bias),
            steps=_STEPS,
            lr=_RATE,
        )
        weight, bias = adapted.head_weight.numpy()[0], adapted.head_bias.numpy()[0]
        return cls(weight * (scale / size), bias * scale, centre)

    def logits(self, features: Features) -> NDArray[np.float64]:
        # In double precision, the rounding that depends on the number of rows is negligible.
        return (
            dots((unit(features) - self.centre).astype(float), self.weight.astype(float))
            + self.bias
        )


def _guess(unit_square: float, ways: int, shots: float) -> float:
    """The logits' scale before any example is left out, and so all that one shot has to go by."""
    # A class's lead at its own mean is 1 / share of its logit there.
    share = 1 - 1 / ways
    # At one shot this is 1 less the mean cosine between classes: the closer, the more mistakes.
    gap = min(max(unit_square / share, _LEAST_GAP), 1)
    return share * (_GUESS_AT_ONE * gap / shots + _GUESS_AT_MANY * (1 - 1 / shots))


def _whiten(
    rows: Features, means: Features, examples: Examples, shrinkage: float
) -> tuple[Features, Features]:
    """The means times P = (R'R / shrinkage + I)^-1, where R holds the examples' residuals; and each
    check's products with those, as they would be had it been left out of both."""
    checks, labels = examples.checks, examples.labels
    if not len(checks):
        return means, means[:0]
    residuals, columns = torch.from_numpy(rows - means[labels]), torch.from_numpy(means).T
    # The smaller of the two Gram matrices is inverted.
    few = len(rows) <= rows.shape[1]
    gram = residuals @ residuals.T if few else residuals.T @ residuals
    gram.diagonal().add_(shrinkage)
    lower = torch.linalg.cholesky(gram)
    # For a check's residual r, `along` is r'P m and `leverage` is r'P r, both over the shrinkage.
    if few:
        solved = torch.cholesky_solve(residuals @ columns, lower)
        whitened, along = means - (solved.T @ residuals).numpy(), solved.numpy()[checks]
        picked = np.zeros((len(checks), len(rows)), np.float32)
        picked[np.arange(len(checks)), checks] = 1
        leverage = 1 - shrinkage * _inverse_form(picked, lower)
    else:
        solved, checked = (
            torch.cholesky_solve(columns, lower).T.contiguous(),
            residuals.numpy()[checks],
        )
        whitened, along = shrinkage * solved.numpy(), dots(checked, solved.numpy())
        leverage = _inverse_form(checked, lower)

    # Leaving an example out takes n / (n - 1) r r' from the scatter, which Sherman and Morrison's
    # formula carries into P, and r / (n - 1) from its class's mean.
    own = np.arange(len(checks)), labels[checks]
    others = (examples.counts[own[1]] - 1).astype(np.float32)
    share = 1 + 1 / others
    growth = shrinkage / (1 - share * leverage).clip(1e-6)
    products = dots(means[own[1]], whitened) + along * ((1 + share * along[own]) * growth)[:, None]
    products[own] -= (along[own] + leverage) * growth / others
    return whitened, products


def _inverse_form(rows: Features, lower: Tensor) -> NDArray[np.float32]:
    """v' (lower lower')^-1 v for each row v."""
    solved = torch.linalg.solve_triangular(lower, torch.from_numpy(rows).T, upper=False)
    return squares(solved.numpy().T)
