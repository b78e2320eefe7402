"""A run's folder: its configuration, checkpoints and metrics."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch.optim import Optimizer

from uapml_ext.errors import UapmlError
from uapml_ext.methods import Method
from uapml_ext.training import files
from uapml_ext.training.checkpoint import frozen_state, load_state, state_of
from uapml_ext.training.config import RunConfig
from uapml_ext.training.runtime import pick_device, seeded


@dataclass(frozen=True)
class Metrics:
    """One line of metrics.jsonl. Training figures are means since the line before."""

    iteration: int
    loss: float
    accuracy: float
    val_accuracy: float | None
    val_ci95: float | None
    seconds: float  # since the run began, breaks left out


def best_of(history: Sequence[Metrics]) -> Metrics:
    """The highest validation accuracy; the latest among equals, or without validation."""
    return max(history, key=lambda line: (line.val_accuracy or 0, line.iteration))


class Run:
    """A run on disk. Making this object touches nothing."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self._config_path = self.folder / "run.json"

    def config(self) -> RunConfig:
        if not self._config_path.is_file():
            raise UapmlError(f"{self.folder} holds no run; name the out folder of a training")
        saved = files.read_json(self._config_path)
        try:
            return RunConfig.from_saved(saved)
        except UapmlError:
            raise
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise files.damaged(self._config_path, repr(error)) from error

    def model(self, checkpoint: str = "best", device: str = "cpu", **changes: Any) -> Method:
        """The trained model in evaluation mode, with any of its test-time settings changed."""
        return self.open(self.config().for_test(changes), checkpoint, pick_device(device))[0]

    def open(self, config: RunConfig, checkpoint: str, device: torch.device) -> tuple[Method, int]:
        """The model of `config` with a checkpoint's weights, and that checkpoint's iteration."""
        if not self._path(checkpoint).is_file():
            raise UapmlError(
                f"{self.folder} has no {checkpoint} checkpoint; resume its training to get one"
            )
        with seeded(device, 0):  # Leaves the caller's random state as it was.
            model = config.build(weights=False)
        history = self._load(checkpoint, model)
        return model.to(device).eval(), history[-1].iteration

    def started(self) -> bool:
        """Whether there is a checkpoint to carry on from."""
        return self._path("latest").exists()

    def check_unused(self) -> None:
        if self._config_path.exists():
            raise UapmlError(
                f"{self.folder} already holds a run; resume it, or name another folder"
            )
        if self.folder.exists() and (
            not self.folder.is_dir()
            or any(not p.name.startswith(".") for p in self.folder.iterdir())
        ):
            raise UapmlError(f"{self.folder} is not an empty folder; name a new or empty one")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The sole right to write here. The system takes it back from a process that dies."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise UapmlError(
                f"another training is using {self.folder}; wait for it, or name another folder"
            ) from None
        with held:
            yield

    def create(self, config: RunConfig) -> None:
        self.check_unused()
        files.write_json(self._config_path, asdict(config))

    def save(self, model: Method, optimizer: Optimizer, history: Sequence[Metrics]) -> None:
        notes = {"history": [asdict(line) for line in history]}
        # Writing a frozen backbone would take longer than the stretch, so it is written once.
        if len(history) == 1 and (frozen := frozen_state(model)):
            files.write_tensors(self._path("backbone"), frozen, {})
        # The latest goes last: after a crash before it, resuming writes the others again.
        if best_of(history) is history[-1]:
            files.write_tensors(self._path("best"), state_of(model), notes)
        files.write_tensors(self._path("latest"), state_of(model, optimizer), notes)
        self._write_metrics(history)

    def restore(self, model: Method, optimizer: Optimizer) -> list[Metrics]:
        """Load the latest checkpoint, if there is one, and return the history up to it."""
        if not self.started():
            return []
        history = self._load("latest", model, optimizer)
        self._write_metrics(history)
        return history

    def _load(
        self, checkpoint: str, model: Method, optimizer: Optimizer | None = None
    ) -> list[Metrics]:
        tensors, notes = files.read_tensors(self._path(checkpoint))
        if frozen_state(model):
            tensors |= files.read_tensors(self._path("backbone"))[0]
        try:
            load_state(tensors, model, optimizer)
            return [Metrics(**line) for line in notes["history"]]
        except (RuntimeError, KeyError, TypeError) as error:
            raise files.damaged(self._path(checkpoint), "it does not match run.json") from error

    def _write_metrics(self, history: Sequence[Metrics]) -> None:
        lines = "".join(json.dumps(asdict(line)) + "\n" for line in history)
        files.write_atomically(self.folder / "metrics.jsonl", lines.encode())

    def _path(self, checkpoint: str) -> Path:
        return self.folder / f"{checkpoint}.safetensors"
