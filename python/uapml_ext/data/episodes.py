"""Few-shot episodes, each a function of the seed and its index alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uapml_ext.data.draws import derive, distinct
from uapml_ext.data.image_set import SPLITS, Indices
from uapml_ext.data.mixture import Mixture
from uapml_ext.errors import UapmlError
from uapml_ext.settings import check_known


class Batch(NamedTuple):
    """B tasks as tensors. An example is an image, or whatever was computed from one."""

    support: Tensor  # [B, N, ...]
    labels: Tensor  # [B, N]
    query: Tensor  # [B, Q, ...]
    query_labels: Tensor  # [B, Q]


@dataclass(frozen=True, eq=False)
class Episodes:
    """B episodes, as numbers of the mixture's data sets, classes and images."""

    mixture: Mixture
    sets: Indices  # [B]
    classes: Indices  # [B, ways]; label c stands for classes[b, c]
    support: Indices  # [B, N]
    labels: Indices  # [B, N]
    query: Indices  # [B, Q]
    query_labels: Indices  # [B, Q]

    @property
    def set_names(self) -> list[str]:
        return [self.mixture.names[number] for number in self.sets]

    @property
    def class_names(self) -> list[list[str]]:
        return [[self.mixture.class_names[number] for number in row] for row in self.classes]

    def batch(
        self, device: torch.device | str = "cpu", fetch: Callable[[Indices], Tensor] | None = None
    ) -> Batch:
        """The episodes' images, or what `fetch` returns for their numbers."""
        fetch = fetch or (lambda index: self.mixture.images(index, device))
        return Batch(
            fetch(self.support),
            torch.from_numpy(self.labels).to(device),
            fetch(self.query),
            torch.from_numpy(self.query_labels).to(device),
        )


class EpisodeSampler:
    """Draws episodes from one split. Episode i comes from data set i modulo their number."""

    def __init__(
        self, mixture: Mixture, split: str, *, ways: int, shots: int, queries: int, seed: int = 0
    ) -> None:
        check_known("split", [split], SPLITS)
        if ways < 1 or shots < 1 or queries < 0:
            raise UapmlError(
                f"ways, shots and queries are {ways}, {shots} and {queries}; "
                "expected at least 1, 1 and 0"
            )
        self.mixture, self.split = mixture, split
        self.ways, self.shots, self.queries = ways, shots, queries
        self._key = derive(seed, SPLITS.index(split))

        sets = zip(mixture.sets, mixture.first_class, strict=False)
        labels = np.concatenate([data.labels.astype(np.int64) + first for data, first in sets])
        self._by_class = labels.argsort(kind="stable")
        self._class_size = np.bincount(labels, minlength=len(mixture.class_names))
        self._class_start = self._class_size.cumsum() - self._class_size

        pools = [self._classes_of(number) for number in range(len(mixture.sets))]
        self._pool = np.concatenate(pools)
        self._pool_size = np.array([len(pool) for pool in pools])
        self._pool_start = self._pool_size.cumsum() - self._pool_size

    def sample(self, indices: Sequence[int]) -> Episodes:
        """The episodes with these indices, such as `range(1000)`."""
        index = np.asarray(indices, np.int64)
        sets = index % len(self.mixture.sets)
        keys = derive(derive(self._key, index)[:, None], np.arange(self.ways + 1))
        ranks = distinct(keys[:, 0], self._pool_size[sets], self.ways)
        classes = self._pool[self._pool_start[sets, None] + ranks]
        ranks = distinct(keys[:, 1:], self._class_size[classes], self.shots + self.queries)
        images = self._by_class[self._class_start[classes, None] + ranks]

        def flat(part: Indices) -> tuple[Indices, Indices]:
            labels = np.tile(np.arange(self.ways).repeat(part.shape[2]), (len(index), 1))
            return part.reshape(labels.shape), labels

        support, query = images[..., : self.shots], images[..., self.shots :]
        return Episodes(self.mixture, sets, classes, *flat(support), *flat(query))

    def _classes_of(self, number: int) -> Indices:
        mixture = self.mixture
        name, split = mixture.names[number], mixture.sets[number].class_split
        if split is None:
            raise UapmlError(f"{name} has no split of its classes; call .with_split(seed) on it")
        classes = np.flatnonzero(np.array(split) == self.split) + mixture.first_class[number]
        if len(classes) < self.ways:
            counts = ", ".join(f"{split.count(other)} {other}" for other in SPLITS)
            raise UapmlError(
                f"{name} has {len(classes)} {self.split} classes but an episode needs {self.ways} "
                f"(its classes: {counts}); lower ways, or add classes"
            )
        smallest = classes[self._class_size[classes].argmin()]
        if self._class_size[smallest] < self.shots + self.queries:
            raise UapmlError(
                f"{name}: class {mixture.class_names[smallest]!r} has {self._class_size[smallest]} "
                f"images but an episode needs {self.shots + self.queries} ({self.shots} shots and "
                f"{self.queries} queries); lower shots or queries, or add images"
            )
        return classes
