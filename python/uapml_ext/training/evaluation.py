"""Evaluating a saved run."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from uapml_ext.data import EpisodeSampler, Source
from uapml_ext.errors import UapmlError
from uapml_ext.progress import bars
from uapml_ext.training.features import cached_features
from uapml_ext.training.options import EvalSettings
from uapml_ext.training.run import Run
from uapml_ext.training.runtime import pick_device
from uapml_ext.training.scoring import Score, episode_accuracies


@dataclass(frozen=True)
class Evaluation(Score):
    """The score over all episodes, that on each data set, and what it takes to repeat them."""

    data_sets: dict[str, Score]
    protocol: dict[str, Any]


def evaluate(
    run: str | os.PathLike[str],
    data: Source | Sequence[Source] | None = None,
    *,
    device: str = "auto",
    progress: bool = True,
    **given: Any,
) -> Evaluation:
    """Measure a run's accuracy, by default on 1,000 episodes of its own test classes.

    Args:
        run: The folder that `train` wrote.
        data: Data sets to use instead of the run's own.
        device: A torch device, or "auto" for a CUDA GPU if there is one.
        progress: Whether to show progress on standard error.
        **given: Fields of `EvalSettings`, and the method's test-time settings, such as
            `modulation="frozen"`.
    """
    settings, shared = EvalSettings.among(given), EvalSettings.specs()
    saved, where = Run(run), pick_device(device)
    config = saved.config().for_test({k: value for k, value in given.items() if k not in shared})
    model, iteration = saved.open(config, settings.checkpoint, where)
    mixture = config.mixture(data, progress) if data else config.own_mixture(None, progress)
    sets = len(mixture.sets)
    if settings.episodes < sets:
        raise UapmlError(f"episodes is {settings.episodes}; expected at least {sets}, one a set")

    shape = {
        name: getattr(settings, name) or getattr(config.settings, name)
        for name in ("ways", "shots", "queries")
    }
    own_most = None if settings.shots else config.settings.max_shots
    shape["max_shots"] = settings.max_shots or own_most or shape["shots"]
    sampler = EpisodeSampler(mixture, settings.split, seed=settings.seed, **shape)
    with bars(progress) as shown:
        # Of other data, only the images that the episodes use are embedded.
        cached = config.settings.caches_features and not data
        accuracies = episode_accuracies(
            model,
            sampler,
            settings.episodes,
            seed=settings.seed,
            device=where,
            progress=shown,
            rows=cached_features(model.backbone, mixture, where, shown) if cached else None,
        )
    return Evaluation(
        **asdict(Score.of(accuracies)),
        data_sets={name: Score.of(accuracies[i::sets]) for i, name in enumerate(mixture.names)},
        protocol={
            **asdict(settings),
            **shape,
            "iteration": iteration,
            "image_size": config.settings.image_size,
            "batch_norm": model.batch_norm,
            "classes": {
                name: (one.class_split or ()).count(settings.split)
                for name, one in zip(mixture.names, mixture.sets, strict=True)
            },
            "device": str(where),
            "training": asdict(config.settings),
            "method_settings": asdict(config.method_settings),
        },
    )
