"""Does sigma grow on the dimensions along which tasks differ? That is UAPML's Proposition 1.

Every task has the same five classes. Its features fall in three groups:

    shared    tell the classes apart, and are the same in every task
    planted   tell them apart too, but each task moves them by an offset of its own
    useless   are noise of one distribution in every task

`prompt_weight` is held at the identity and the head does not adapt, so dimension d of the prompt
alone can undo the offset of feature d. Run `python benchmarks/planted_tasks.py`.
"""

import argparse

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from uapml_ext import PromptedHead

GROUPS = ("shared", "planted", "useless")
WAYS, SHOTS, TASKS, EACH = 5, 5, 16, 4
WIDTH = EACH * len(GROUPS)
OFFSET = 1.5
LEVEL = 6.0  # keeps the features clear of the merge's ReLU


def draw(centres: Tensor, tasks: int) -> tuple[Tensor, Tensor, Tensor]:
    """Support sets, their labels, and queries with the same labels."""
    labels = torch.arange(WAYS).repeat(tasks, SHOTS)
    offsets = torch.zeros(tasks, 1, WIDTH)
    offsets[..., EACH : 2 * EACH].normal_(std=OFFSET)
    support, query = LEVEL + centres[labels] + offsets + torch.randn(2, *labels.shape, WIDTH)
    return support, labels, query


def trial(seed: int, iterations: int, modulation: str, kl_weight: float) -> Tensor:
    """Each group's mean sigma, its adapted prompts' spread, and accuracy adapted and frozen."""
    torch.manual_seed(seed)
    centres = torch.randn(WAYS, len(GROUPS), EACH)
    centres[:, 1], centres[:, 2] = centres[torch.randperm(WAYS), 0], 0  # equally telling
    centres = (centres - centres.mean(0)).flatten(1)
    head = PromptedHead(
        WIDTH, WAYS, start="learned", merge="shift", prompt_size=WIDTH, head_lr=0.0, prompt_lr=1.0,
        train_modulation=modulation, modulation=modulation,
    )  # fmt: skip
    assert head.prompt_weight is not None
    assert head.head_weight is not None
    assert head.rho is not None
    torch.nn.init.eye_(head.prompt_weight).requires_grad_(False)
    torch.nn.init.zeros_(head.head_weight)
    optimizer = torch.optim.Adam(head.parameters(), 0.02, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)
    for _ in range(iterations):
        support, labels, query = draw(centres, TASKS)
        adapted = head(support, labels, query)
        loss = cross_entropy(adapted.logits.mT, labels) + kl_weight * adapted.kl.mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    frozen = PromptedHead(WIDTH, WAYS, head.settings, modulation="frozen")
    frozen.load_state_dict(head.state_dict())
    support, labels, query = draw(centres, 2000)
    with torch.no_grad():
        results = [model.eval()(support, labels, query) for model in (head, frozen)]
        by_dimension = torch.stack([softplus(head.rho), results[0].prompt.std(0)])
    accuracies = [100 * (result.logits.argmax(2) == labels).float().mean() for result in results]
    return torch.cat([by_dimension.view(-1, EACH).mean(1), torch.stack(accuracies)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--iterations", type=int, default=1000)
    given = parser.parse_args()
    columns = [f"{what}, {group}" for what in ("Sigma", "Spread") for group in GROUPS]
    columns = ["Trained under", "KL weight", *columns, "Accuracy", "Frozen"]
    print("Mean ± standard deviation over seeds.\n")
    print("|", " | ".join(columns), "|\n" + "| --- " * len(columns) + "|")
    for modulation in ("none", "soft"):
        for kl_weight in (1e-4, 1e-2, 1.0):
            trials = [trial(n, given.iterations, modulation, kl_weight) for n in range(given.seeds)]
            spreads, means = torch.std_mean(torch.stack(trials), 0)
            cells = [
                f"{mean:.2f} ± {spread:.2f}" for mean, spread in zip(means, spreads, strict=True)
            ]
            print(f"| {modulation} | {kl_weight:g} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
