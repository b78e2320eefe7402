"""What defines a run: its settings and its data. This is the content of run.json."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from uapml_ext.backbones import Frozen, build_backbone, is_pretrained
from uapml_ext.backbones.pretrained import default_size, portable
from uapml_ext.data import ImageSet, Mixture, Source, load_sets
from uapml_ext.data.overlap import shared_names, split_together
from uapml_ext.data.pixels import DECODING
from uapml_ext.data.rotations import ROTATIONS, TURNS
from uapml_ext.data.spelling import MINI
from uapml_ext.errors import UapmlError
from uapml_ext.methods import Method, method_named
from uapml_ext.progress import bars
from uapml_ext.settings import Settings, check_known
from uapml_ext.training.options import TrainSettings

# The rates that suit a fresh network would undo the pretraining in a few steps.
_FINE_TUNING_SHARE = 0.01
# A run stores what None came to mean for these.
_FILLED_IN = ("image_size", "freeze", "backbone_rate")


def resolve(given: Mapping[str, Any]) -> tuple[TrainSettings, Settings]:
    """The shared settings and the method's own: those given, else the recipe's, else defaults."""
    named = TrainSettings.among(given)
    method = method_named(named.method)
    check_known("setting", given, [*TrainSettings.specs(), *method.settings_type.specs()])
    check_known(f"{named.method} recipe", [named.recipe], method.recipes)
    values = {**method.recipes[named.recipe], **given}
    settings, method_settings = TrainSettings.among(values), method.settings_type.among(values)
    backbone = portable(settings.backbone)
    unset: dict[str, Any] = {"freeze": False, "backbone_rate": 1.0}
    if is_pretrained(backbone):
        size = default_size(backbone)
        unset = {"freeze": True, "backbone_rate": _FINE_TUNING_SHARE, "image_size": size}
    filled = {name: value for name, value in unset.items() if getattr(settings, name) is None}
    return replace(settings, backbone=backbone, **filled), method_settings


@dataclass(frozen=True)
class DataRecord:
    """What a run remembers of a data set."""

    name: str
    path: str | None
    fingerprint: str
    split: dict[str, str]  # by class name

    @classmethod
    def of(cls, data: ImageSet) -> Self:
        return cls(data.name, data.source, data.fingerprint(), data.split)

    @property
    def upright(self) -> Self:
        """This record without the classes that rotations added."""
        if not self.name.endswith(ROTATIONS):
            return self
        split = {name: part for name, part in self.split.items() if not name.endswith(TURNS[1:])}
        name, path = self.name.removesuffix(ROTATIONS), self.path
        return replace(self, name=name, path=path and path.removesuffix(ROTATIONS), split=split)

    def resembles(self, name: str, classes: set[str]) -> bool:
        """Whether a set is this one, to judge by names."""
        most = 2 * len(shared_names(classes, self.split)) > min(len(classes), len(self.split))
        return most or name == self.name or classes == self.split.keys()


@dataclass(frozen=True)
class RunConfig:
    settings: TrainSettings  # with every default filled in
    method_settings: Settings
    channels: int
    data: tuple[DataRecord, ...]
    decoding: int = DECODING  # the rules by which its images became pixels

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> Self:
        settings = TrainSettings.from_saved(saved["settings"])
        return cls(
            settings,
            method_named(settings.method).settings_type.from_saved(saved["method_settings"]),
            int(saved["channels"]),
            tuple(DataRecord(**record) for record in saved["data"]),
            int(saved.get("decoding", 1)),
        )

    def build(self, weights: bool = True) -> Method:
        """The run's model, untrained. Without `weights`, a pretrained backbone is random too."""
        settings = self.settings
        assert settings.image_size is not None
        backbone, features = build_backbone(
            settings.backbone, self.channels, settings.image_size, weights=weights
        )
        if settings.freeze:
            backbone = Frozen(backbone, features)
        method = method_named(settings.method)
        return method(backbone, features, settings.ways, self.method_settings)

    def for_test(self, changes: Mapping[str, Any]) -> Self:
        """This run with some of the method's test-time settings changed."""
        specs = self.method_settings.specs()
        check_known("test-time setting", changes, [name for name in specs if specs[name].at_test])
        return replace(self, method_settings=replace(self.method_settings, **changes))

    def check_settings(self, given: Mapping[str, Any]) -> None:
        """Refuse any given setting that is not the run's."""
        saved = asdict(self.settings) | asdict(self.method_settings)
        check_known("setting", given, saved)
        if isinstance(backbone := given.get("backbone"), str):
            given = {**given, "backbone": portable(backbone)}
        differences = [
            f"{name} is {value!r} but the run has {saved[name]!r}"
            for name, value in given.items()
            if value != saved[name] and not (value is None and name in _FILLED_IN)
        ]
        if differences:
            raise UapmlError(
                f"cannot resume: {', and '.join(differences)}; leave a setting out to keep the "
                "run's, or train into a new folder"
            )

    def mixture(self, sources: Source | Sequence[Source], progress: bool) -> Mixture:
        """Any data sets as the model expects them. The run's own classes keep their split."""
        sets = self._loaded(sources, progress)
        seed, least = self.settings.seed, self.settings.min_held_out
        known = [self._split_of(data) for data in sets]
        sets = [
            data.with_split(seed, k, min_held_out=least)
            for data, k in zip(sets, known, strict=True)
        ]
        unseen = [number for number, split in enumerate(known) if split is None]
        trained = [name for one in self.data for name, part in one.split.items() if part == "train"]
        for data, stored in zip(sets, known, strict=True):
            new = data.upright.split.items() - (stored or {}).items()
            held_out = (name for name, part in new if part != "train")
            if shared := shared_names(held_out, trained):
                bars(progress).console.print(
                    f"{len(shared)} held-out classes of {data.name}, such as {shared[0]!r}, are "
                    "named like classes that the run was trained on"
                )
        return Mixture(sets, self.channels, unseen)

    def own_mixture(self, sources: Source | Sequence[Source] | None, progress: bool) -> Mixture:
        """The run's own data, from where it was or from `sources`, given that it is unchanged."""
        if not sources:
            sources = [record.path for record in self.data if record.path]
            if len(sources) < len(self.data):
                raise UapmlError("the run was trained on data in memory; pass it again as data")
        sets = self._loaded(sources, progress)
        if len(sets) != len(self.data):
            raise UapmlError(
                f"data names {len(sets)} sets but the run has {len(self.data)} "
                f"({', '.join(record.name for record in self.data)}); name the same ones"
            )
        for data, record in zip(sets, self.data, strict=True):
            if data.fingerprint() != record.fingerprint:
                changed = sorted(set(data.class_names) ^ record.split.keys())
                what = f"classes, such as {changed[0]!r}," if changed else "images or labels"
                older = f" (if load_set read it, give that decoding={self.decoding})"
                raise UapmlError(
                    f"{data.path or data.name} has other {what} than the {record.name} that the "
                    "run was trained on; restore it, or name it as data to evaluate it as it is"
                    + (older if self.decoding < DECODING and not changed else "")
                )
        pairs = zip(sets, self.data, strict=True)
        return Mixture([data.with_split(0, record.split) for data, record in pairs], self.channels)

    def _loaded(self, sources: Source | Sequence[Source], progress: bool) -> list[ImageSet]:
        size = self.settings.image_size
        return load_sets(sources, size, progress=progress, decoding=self.decoding)

    def _split_of(self, data: ImageSet) -> dict[str, str] | None:
        """The stored split of the set that `data` is, even if it was moved, cut or has grown."""
        matches = [record for record in self.data if record.fingerprint == data.fingerprint()]
        data, records = data.upright, [record.upright for record in self.data]
        matches += [record for record in records if data.source and record.path == data.source]
        names = set(data.class_names)
        if data.origin:  # A +mini set holds out some of the whole set's training classes.
            whole = data.name.removesuffix(MINI)
            matches += [record for record in records if record.name.removesuffix(MINI) == whole]
        if data.unsplit:  # The seed would draw its test classes anew.
            alike = [record for record in records if record.resembles(data.name, names)]
            matches += sorted(alike, key=lambda record: len(names ^ record.split.keys()))
        # A set may join several of the run's. The closest match has the last word.
        return {n: part for one in reversed(matches) for n, part in one.split.items()} or None


def configure(
    data: Source | Sequence[Source], given: Mapping[str, Any], progress: bool
) -> tuple[RunConfig, Mixture]:
    """A new run, and its data."""
    settings, method_settings = resolve(given)
    sets = load_sets(data, settings.image_size, progress=progress)
    mixture = Mixture(split_together(sets, settings.seed, settings.min_held_out, progress))
    settings = replace(settings, image_size=mixture.size[0])
    records = tuple(DataRecord.of(one) for one in mixture.sets)
    return RunConfig(settings, method_settings, mixture.channels, records), mixture
