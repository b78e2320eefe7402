"""The outer loop, which is the same for every method."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress

from uapml_ext.data import EpisodeSampler, Mixture, Source, load_sets
from uapml_ext.errors import DivergedError, UapmlError
from uapml_ext.progress import bars
from uapml_ext.training.config import DataRecord, RunConfig, resolve
from uapml_ext.training.options import TrainSettings
from uapml_ext.training.run import Metrics, Run, best_of
from uapml_ext.training.runtime import pick_device, seeded
from uapml_ext.training.scoring import Score, episode_accuracies

_WARM_UP_SHARE = 0.05


@dataclass(frozen=True)
class Trained:
    """Where a run was saved, and how it went."""

    folder: Path
    history: list[Metrics]
    best: Metrics


def train(
    data: Source | Sequence[Source] | None,
    out: str | os.PathLike[str],
    *,
    resume: bool = False,
    device: str = "auto",
    progress: bool = True,
    **given: Any,
) -> Trained:
    """Meta-train a model and save it as a run.

    Args:
        data: One or more folders, zips, .npz files or `ImageSet`s. None when resuming takes the
            run's own.
        out: A new or empty folder, or the run to resume.
        resume: Carry on from the run's latest checkpoint, with the run's settings.
        device: A torch device, or "auto" for a CUDA GPU if there is one.
        progress: Whether to show progress on standard error.
        **given: Fields of `TrainSettings` and of the method's settings. They override the recipe.
    """
    run, where = Run(out), pick_device(device)
    if resume:
        config = run.config()
        config.check_settings(given)
        mixture = config.own_mixture(data, progress)
    else:
        run.check_unused()
        config, mixture = _configure(data or [], given, progress)
    # Every check of the settings and the data comes before the first write.
    trainer = Trainer(config, mixture, where)
    with run.locked(), bars(progress) as shown:
        if not resume:
            run.create(config)
        history = trainer.fit(run, shown)
    return Trained(run.folder, history, best_of(history))


def outer_rate(settings: TrainSettings, iteration: int) -> float:
    """Adam's rate in an iteration, counted from 0."""
    if settings.schedule == "constant":
        return settings.lr
    warm_up = min(1.0, (iteration + 1) / (_WARM_UP_SHARE * settings.iterations))
    return settings.lr * warm_up * (1 + math.cos(math.pi * iteration / settings.iterations)) / 2


class Trainer:
    """Trains in stretches, each ending in a validation and a checkpoint.

    Episodes, rates and noise follow from the seed and the iteration. So the model's state and
    Adam's are all that a stretch inherits, and a resumed run equals an unbroken one.
    """

    def __init__(self, config: RunConfig, mixture: Mixture, device: torch.device) -> None:
        self.settings = settings = config.settings
        self.device = device

        def sampler(split: str) -> EpisodeSampler:
            return EpisodeSampler(
                mixture,
                split,
                ways=settings.ways,
                shots=settings.shots,
                max_shots=settings.max_shots,
                queries=settings.queries,
                seed=settings.seed,
            )

        self.training = sampler("train")
        try:
            self.validation = sampler("val") if settings.val_episodes else None
        except UapmlError as error:
            raise UapmlError(f"{error}, or set val_episodes to 0 to skip validation") from error
        with seeded(device, settings.seed):
            self.model = config.build().to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), settings.lr)

    def fit(self, run: Run, progress: Progress) -> list[Metrics]:
        """Train from the run's latest checkpoint, or from the start, to the last iteration."""
        history = run.restore(self.model, self.optimizer)
        done, spent = (history[-1].iteration, history[-1].seconds) if history else (0, 0.0)
        total, began = self.settings.iterations, time.monotonic() - spent
        task = progress.add_task("Training", total=total, completed=done)
        while done < total:
            stretch = range(done, min(done + self.settings.val_every, total))
            try:
                with seeded(self.device, self.settings.seed, done + 1):
                    figures = []
                    for iteration in stretch:
                        figures.append(self.step(iteration))
                        progress.advance(task)
                score = self._validate(progress)
            except DivergedError as error:
                kept = (
                    f"the checkpoint of iteration {done} is kept" if done else "nothing was saved"
                )
                raise DivergedError(f"training diverged and {kept}: {error}") from error
            done = stretch.stop
            loss, accuracy = (sum(column) / len(column) for column in zip(*figures, strict=True))
            val, ci95 = (score.accuracy, score.ci95) if score else (None, None)
            history.append(Metrics(done, loss, accuracy, val, ci95, time.monotonic() - began))
            run.save(self.model, self.optimizer, history)
            progress.console.print(
                f"iteration {done}/{total}  loss {loss:.3f}  train {accuracy:.2%}"
                + (f"  val {score}" if score else "")
            )
        return history

    def step(self, iteration: int) -> tuple[float, float]:
        """One update of the meta-parameters. Returns the batch's loss and accuracy."""
        tasks = self.settings.tasks
        episodes = self.training.sample(range(iteration * tasks, (iteration + 1) * tasks))
        batch = episodes.batch(self.device)
        outcome = self.model(batch)
        loss = outcome.loss.item()
        if not math.isfinite(loss):
            raise DivergedError(
                f"the loss is {loss} in iteration {iteration + 1}; lower lr or the inner rates"
            )
        self.optimizer.zero_grad()
        outcome.loss.backward()
        for group in self.optimizer.param_groups:
            group["lr"] = outer_rate(self.settings, iteration)
        self.optimizer.step()
        if outcome.to_store is not None:
            self.model.remember(outcome.to_store, torch.from_numpy(episodes.classes))
        return loss, (outcome.logits.argmax(2) == batch.query_labels).float().mean().item()

    def _validate(self, progress: Progress) -> Score | None:
        # A stretch's last update has met no loss yet, and must not replace a good checkpoint.
        for name, value in self.model.state_dict().items():
            if not value.isfinite().all():
                raise DivergedError(f"{name} is not finite; lower lr or the inner rates")
        if self.validation is None:
            return None
        accuracies = episode_accuracies(
            self.model.eval(),
            self.validation,
            self.settings.val_episodes,
            seed=self.settings.seed,
            device=self.device,
            progress=progress,
        )
        self.model.train()
        return Score.of(accuracies)


def _configure(
    data: Source | Sequence[Source], given: dict[str, Any], progress: bool
) -> tuple[RunConfig, Mixture]:
    settings, method_settings = resolve(given)
    sets = load_sets(data, settings.image_size, progress=progress)
    least = settings.min_held_out
    mixture = Mixture([one.with_split(settings.seed, min_held_out=least) for one in sets])
    settings = replace(settings, image_size=mixture.size[0])
    records = tuple(DataRecord.of(one) for one in mixture.sets)
    return RunConfig(settings, method_settings, mixture.channels, records), mixture
