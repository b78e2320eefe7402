"""FewShotClassifier's accuracy, calibration and "none of these", beside three rivals.

Images go through the classifier's own embedding, and all the heads get the same features.
"""

import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray
from rich import box
from rich.console import Console
from rich.table import Table
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize
from sklearn.utils.parallel import Parallel, delayed

from uapml_ext import FewShotClassifier
from uapml_ext.data import load_set

SETS = {
    "miniImageNet": "mini_imagenet_84.zip",
    "CIFAR-FS": "cifar_fs_32.npz",
    "Flowers": "vgg_flowers_32.npz",
    "DTD": "dtd_32.npz",
    "QuickDraw": "quickdraw_28.npz",
}
WAYS, UNSEEN, QUERIES = 5, 2, 15
SHOTS = {"1": [1] * WAYS, "5": [5] * WAYS, "20": [20] * WAYS, "uneven": [1, 2, 4, 7, 12]}
RIVALS = ("mean", "cosine", "logistic")
BINS, NONE_BELOW = 15, 0.05

Array = NDArray[Any]


def main(
    data: Annotated[Path, typer.Argument(help=f"A folder with {', '.join(SETS.values())}.")],
    device: str = "auto",
    backbone: Annotated[str | None, typer.Option(help="Default: the classifier's.")] = None,
    image_size: Annotated[int | None, typer.Option(help="Default: the classifier's.")] = None,
    split: str = "test",
    episodes: Annotated[int, typer.Option(min=2)] = 600,
    images: Annotated[int, typer.Option(min=35, help="The most to embed of a class.")] = 100,
    jobs: Annotated[int, typer.Option(help="Processes for the episodes; -1 is one a core.")] = -1,
    json_path: Annotated[Path | None, typer.Option("--json", help="Also write this file.")] = None,
) -> None:
    embedder = FewShotClassifier(backbone, image_size=image_size, device=device)
    features = {}
    for name, file in SETS.items():
        loaded = load_set(data / file)
        classes = [c for c, part in enumerate(loaded.class_split or ()) if part == split]
        members = [np.flatnonzero(loaded.labels == c)[:images] for c in classes]
        rows = normalize(embedder.embed(loaded.images[np.concatenate(members)]))
        features[name] = np.split(rows, np.cumsum([len(m) for m in members])[:-1])
    cells = [(shots, name) for shots in SHOTS for name in SETS]
    found = Parallel(jobs)(delayed(_measure)(features[n], SHOTS[s], episodes) for s, n in cells)

    table = Table(
        *("Shots", "Set", "Ours", "Class mean", "Cosine", "Logistic", "Ours less the best"),
        *("ECE", "Logistic's ECE", "AUROC", "Refused: known", "unseen"),
        box=box.MARKDOWN,
    )
    results = [{"shots": s, "set": n, **one} for (s, n), one in zip(cells, found, strict=True)]
    for result in results:
        table.add_row(
            result["shots"],
            result["set"],
            "{:.1f} ± {:.1f}".format(*result["ours"]),
            *(f"{result[rival][0]:.1f}" for rival in RIVALS),
            "{:+.2f} ± {:.2f}".format(*result["lead"]),
            *(f"{result[key]:.3f}" for key in ("ece", "logistic_ece", "auroc")),
            *(f"{share:.0%}" for share in result["refused"]),
        )
    Console(width=170).print(table)
    leads = np.array([result["lead"] for result in results if result["shots"] != "uneven"])
    half = np.linalg.norm(leads[:, 1]) / len(leads)
    print(f"Mean lead at 1, 5 and 20 shots: {leads[:, 0].mean():+.2f} ± {half:.2f} points")
    if json_path:
        protocol = {**embedder.get_params(), "split": split, "episodes": episodes, "images": images}
        json_path.write_text(json.dumps({"protocol": protocol, "results": results}, indent=1))


def _measure(classes: list[Array], shots: list[int], episodes: int) -> dict[str, Any]:
    generator = np.random.default_rng(shots)
    labels, truth = np.arange(WAYS).repeat(shots), np.arange(WAYS).repeat(QUERIES)
    known = np.arange((WAYS + UNSEEN) * QUERIES) < len(truth)
    scores: dict[str, list[Array]] = {name: [] for name in ("ours", *RIVALS)}
    familiar = []
    for _ in range(episodes):
        drawn = generator.permutation(len(classes))[: WAYS + UNSEEN]
        shuffled = [generator.permutation(classes[c]) for c in drawn]
        examples = [rows[QUERIES:][:count] for rows, count in zip(shuffled, shots, strict=False)]
        support, queries = np.vstack(examples), np.vstack([rows[:QUERIES] for rows in shuffled])
        ours = FewShotClassifier().fit(support, labels)
        # The weights matter only to uneven classes, where they make it much stronger.
        logistic = LogisticRegression(C=10, class_weight="balanced", max_iter=1000)
        means = np.stack([rows.mean(0) for rows in examples])
        scores["ours"].append(ours.predict_proba(queries[known]))
        scores["mean"].append(2 * queries[known] @ means.T - np.square(means).sum(1))
        # A small class's mean is longer, which the distance holds against it and this does not.
        scores["cosine"].append(queries[known] @ normalize(means).T)
        scores["logistic"].append(logistic.fit(support, labels).predict_proba(queries[known]))
        familiar.append(ours.familiarity(queries))

    right = {name: np.argmax(found, 2) == truth for name, found in scores.items()}
    best = max((right[name] for name in RIVALS), key=np.mean)
    refused = np.array(familiar) < NONE_BELOW
    return {
        **{name: _points(hits.mean(1)) for name, hits in right.items()},
        "lead": _points(right["ours"].mean(1) - best.mean(1)),
        "ece": _calibration_error(np.max(scores["ours"], 2), right["ours"]),
        "logistic_ece": _calibration_error(np.max(scores["logistic"], 2), right["logistic"]),
        # Pooled over the episodes, since one threshold has to serve them all.
        "auroc": roc_auc_score(np.tile(known, episodes), np.hstack(familiar)),
        "refused": [refused[:, known].mean(), refused[:, ~known].mean()],
    }


def _points(shares: Array) -> tuple[float, float]:
    """The mean over episodes and the half-width of its 95% interval, in per cent."""
    return 100 * shares.mean(), 196 * shares.std(ddof=1) / len(shares) ** 0.5


def _calibration_error(confidence: Array, right: Array) -> float:
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int).ravel()
    return float(np.abs(np.bincount(bins, (confidence - right).ravel())).sum() / len(bins))


if __name__ == "__main__":
    typer.run(main)
