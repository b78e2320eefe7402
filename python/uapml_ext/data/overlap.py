"""Splitting data sets so that no class is tested under one name and trained under another."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, combinations, product

from uapml_ext.data.image_set import SPLIT_NAMES, SPLITS, ImageSet
from uapml_ext.errors import UapmlError
from uapml_ext.progress import bars

# Two classes are one if this share of the smaller is in the other. Stray duplicates are fewer.
_SHARED = 0.1

Owners = dict[int, list[str]]  # the classes that hold an image, by a hash of its pixels


def split_together(
    sets: Sequence[ImageSet], seed: int, min_held_out: int, show: bool
) -> list[ImageSet]:
    """Each set with its split. Where the seed decides, a class follows its namesakes and copies.

    Where the sets decide, and differ, copies are refused. Namesakes only get a note, since a bed
    of CIFAR-FS is not one of QuickDraw.
    """
    for data in sets:
        _check_whole_classes(data.upright)
    done = {n: data.with_split(seed, min_held_out=min_held_out) for n, data in enumerate(sets)}
    owners = [_owners(data.upright) for data in sets]
    pools = [_left_to_seed(data.upright, done[n].upright) for n, data in enumerate(sets)]
    # The parts that the seed fills: all, or val for a set without one, or those of min_held_out.
    parts = [{*(SPLITS if data.unsplit else pools[n].values())} for n, data in enumerate(sets)]
    order = sorted(done, key=lambda number: (sets[number].unsplit, len(parts[number])))
    for place, number in enumerate(order):
        data, earlier = sets[number], order[:place]
        copies = {other: _copies(owners[number], owners[other]) for other in earlier}
        splits = {other: done[other].upright.split for other in earlier}
        drawn = pools[number]
        fixed = {n: s[n] for s in reversed(splits.values()) for n in shared_names(drawn, s)}
        fixed |= {mine: splits[other][its] for other in earlier for mine, its in copies[other]}
        fixed = {n: part for n, part in fixed.items() if n in drawn and part in parts[number]}
        done[number] = data.with_split(seed, _swapped(drawn, fixed))
        split = done[number].upright.split
        _check_no_copies(data.name, owners[number], split)
        for other, theirs in splits.items():
            for mine, its in copies[other]:
                if split[mine] != theirs[its]:
                    raise UapmlError(
                        f"{split[mine]} class {mine!r} of {data.name} has the images of "
                        f"{theirs[its]} class {its!r} of {sets[other].name}; put both in one "
                        "split, or remove one"
                    )
            if apart := [
                name for name in shared_names(split, theirs) if split[name] != theirs[name]
            ]:
                bars(show).console.print(
                    f"{data.name} and {sets[other].name} have {len(apart)} class names in "
                    f"different splits, such as {apart[0]!r}; if those are the same classes, "
                    "held-out accuracy will be too high"
                )
    return list(done.values())


def shared_names(first: Iterable[str], second: Iterable[str]) -> list[str]:
    """Without names that are only digits: unrelated sets number their classes alike."""
    return sorted(name for name in set(first) & set(second) if not name.isdigit())


def _check_whole_classes(data: ImageSet) -> None:
    """Refuse heron/train/ beside heron/test/, which would pass for two classes."""
    seen: dict[tuple[str | None, ...], str] = {}
    for name in data.class_names:
        folders = name.split("/")
        key = tuple(None if folder.lower() in SPLIT_NAMES else folder for folder in folders)
        if len(folders) > 1 and seen.setdefault(key, name) != name:
            raise UapmlError(
                f"{data.path or data.name}: {seen[key]!r} and {name!r} are one class in two "
                "splits; put its images in one folder, with any train/, val/ and test/ at the top"
            )


def _check_no_copies(name: str, owners: Owners, split: Mapping[str, str]) -> None:
    """Refuse a class that one set holds twice, under names in different splits."""
    by_split = [
        {
            key: own
            for key, names in owners.items()
            if (own := [n for n in names if split[n] == part])
        }
        for part in SPLITS
    ]
    for first, second in combinations(by_split, 2):
        for one, other in _copies(first, second):
            raise UapmlError(
                f"{name}: {split[one]} class {one!r} has the images of {split[other]} class "
                f"{other!r}; remove one, or merge them"
            )


def _left_to_seed(given: ImageSet, drawn: ImageSet) -> dict[str, str]:
    """Where the classes went that the set does not hold out itself."""
    split = given.split
    return {name: part for name, part in drawn.split.items() if split.get(name, "train") == "train"}


def _owners(data: ImageSet) -> Owners:
    """An image in more than two classes, such as a blank, tells nothing and is left out."""
    owners: Owners = {}
    names, colour = data.class_names, data.images.shape[3] == 3
    for image, label in zip(data.images, data.labels.tolist(), strict=True):
        # A grey image has three channels in a set that has colour elsewhere.
        holders = owners.setdefault(hash((image if colour else image.repeat(3)).tobytes()), [])
        if len(holders) < 3 and names[label] not in holders:
            holders.append(names[label])
    return {key: holders for key, holders in owners.items() if len(holders) < 3}


def _copies(first: Owners, second: Owners) -> list[tuple[str, str]]:
    """The pairs of classes that hold the same images."""
    keys = first.keys() & second.keys()
    shared = Counter(pair for key in keys for pair in product(first[key], second[key]))
    mine, theirs = (Counter(chain.from_iterable(side.values())) for side in (first, second))
    sizes = {pair: min(mine[pair[0]], theirs[pair[1]]) for pair in shared}
    return sorted(p for p, size in sizes.items() if shared[p] >= max(_SHARED * size, min(size, 2)))


def _swapped(drawn: Mapping[str, str], fixed: Mapping[str, str]) -> dict[str, str]:
    """The drawn split with `fixed` imposed. Other classes move to keep the splits' sizes."""
    split = {**drawn, **fixed}
    excess = Counter(split.values())
    excess.subtract(drawn.values())
    for name, part in split.items():
        if name not in fixed and excess[part] > 0:
            split[name] = short = min(excess, key=excess.__getitem__)
            excess[part] -= 1
            excess[short] += 1
    return split
