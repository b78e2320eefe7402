"""A model's accuracy on episodes, with each image embedded once."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from rich.progress import Progress
from torch import Tensor

from uapml_ext.data import Batch, EpisodeSampler
from uapml_ext.data.image_set import Indices
from uapml_ext.data.rows import Rows
from uapml_ext.errors import DivergedError
from uapml_ext.methods import Method
from uapml_ext.training.runtime import seeded

# These bound the working memory. A GPU has more of it, and needs larger batches to be busy.
_PIXELS_AT_ONCE = 2**19
_GPU_FACTOR = 8
_VALUES_AT_ONCE = 2**22
_DRAWS_AT_ONCE = 1024

Embed = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Score:
    """Mean accuracy over episodes and the half-width of its 95% interval, as fractions."""

    accuracy: float
    ci95: float
    episodes: int

    @classmethod
    def of(cls, accuracies: NDArray[np.float64], sets: int = 1) -> Self:
        """Data sets take turns and are not drawn, so only the spread within each is noise."""
        count = len(accuracies)
        ci95 = 1.0  # One episode a set says nothing of the spread.
        if count > sets:
            parts = _turns(accuracies, sets)
            variance = sum(len(part) * part.var() for part in parts) / (count - sets)
            ci95 = 1.96 * math.sqrt(variance / count)
        return cls(float(accuracies.mean()), float(ci95), count)

    def __str__(self) -> str:
        return f"{self.accuracy:.2%} +/- {self.ci95:.2%}"


def by_set(values: NDArray[np.float64], names: Sequence[str]) -> dict[str, NDArray[np.float64]]:
    """Each data set's share of [..., episodes]."""
    return dict(zip(names, _turns(values, len(names)), strict=True))


def _turns(values: NDArray[np.float64], sets: int) -> list[NDArray[np.float64]]:
    return [values[..., first::sets] for first in range(sets)]


@torch.no_grad()
def episode_accuracies(
    model: Method,
    sampler: EpisodeSampler,
    episodes: int,
    *,
    seed: int,
    device: torch.device,
    progress: Progress,
    rows: Rows | None = None,
    embed: Embed | None = None,
) -> NDArray[np.float64]:
    """The accuracy on each of the sampler's first episodes, for a model in evaluation mode.

    `rows` may give a frozen backbone's features, to use in place of the mixture's pixels, and
    `embed` may stand in for the model's.
    """
    accuracies = []
    with seeded(device, seed):
        for batch in embedded_episodes(model, sampler, episodes, device, progress, rows, embed):
            logits = model.predict(batch.support, batch.labels, batch.query, sampler.ways)
            if logits.isnan().any():
                raise DivergedError("the model predicts NaN; lower its inner or outer rates")
            accuracies.append((logits.argmax(2) == batch.query_labels).cpu().numpy().mean(1))
    return np.concatenate(accuracies)


def embedded_episodes(
    model: Method,
    sampler: EpisodeSampler,
    episodes: int,
    device: torch.device,
    progress: Progress,
    rows: Rows | None = None,
    embed: Embed | None = None,
) -> Iterator[Batch]:
    """The sampler's first episodes, a bounded number at a time, with each image embedded once."""
    rows = rows or sampler.mixture.pixels
    embed = embed or model.embed
    if model.adapts_backbone:  # A table would be the images again, in four times the bytes.
        fetch = _afresh(embed, rows, device)
    else:
        fetch = _from_table(embed, rows, sampler, episodes, device, progress)
    width = fetch(sampler.sample([0]).support[0, :1]).numel()
    examples = sampler.ways * (sampler.max_shots + sampler.queries)
    task = progress.add_task("Adapting", total=episodes)
    for indices in _chunks(episodes, _VALUES_AT_ONCE // (examples * width)):
        yield sampler.sample(indices).batch(device, fetch)
        progress.advance(task, len(indices))
    progress.remove_task(task)


def _afresh(embed: Embed, rows: Rows, device: torch.device) -> Callable[[Indices], Tensor]:
    return lambda index: embed(rows.inputs(index.ravel(), device)).unflatten(0, index.shape)


def _from_table(
    embed: Embed,
    rows: Rows,
    sampler: EpisodeSampler,
    episodes: int,
    device: torch.device,
    progress: Progress,
) -> Callable[[Indices], Tensor]:
    """A function from the numbers of these episodes' images to their embeddings."""
    used = np.zeros(rows.first[-1], bool)
    for indices in _chunks(episodes, _DRAWS_AT_ONCE):
        drawn = sampler.sample(indices)
        used[drawn.support] = used[drawn.query] = True
    table = torch.cat(list(embedded(embed, rows, np.flatnonzero(used), device, progress)))
    row = used.cumsum() - 1
    return lambda index: table[torch.from_numpy(row[index]).to(device)]


@torch.no_grad()
def embedded(
    embed: Embed,
    rows: Rows,
    index: Indices,
    device: torch.device,
    progress: Progress,
) -> Iterator[Tensor]:
    """`embed` of the numbered rows, a bounded number at a time."""
    task = progress.add_task("Embedding", total=len(index))
    pixels = _PIXELS_AT_ONCE * (1 if device.type == "cpu" else _GPU_FACTOR)
    for chunk in _chunks(len(index), pixels // math.prod(rows.shape[:2])):
        yield embed(rows.inputs(index[chunk.start : chunk.stop], device))
        progress.advance(task, len(chunk))
    progress.remove_task(task)


def _chunks(count: int, size: int) -> list[range]:
    size = max(size, 1)
    return [range(start, min(start + size, count)) for start in range(0, count, size)]
