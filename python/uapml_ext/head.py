"""The module that owns the parameters of `inner_step`, for any backbone."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from uapml_ext.errors import UapmlError
from uapml_ext.memory import NO_MEMORY, Matches, MemorySettings, TaskMemory, pull
from uapml_ext.ops import Adapted, inner_step, task_search
from uapml_ext.settings import check_known, setting

# Squared distances, and a step's effect on the logits, grow with the features' width. With the
# values that suit 64 features, Conv4's 1,600 at 84 px start training at a loss of 20, not 2.
_SCALE_TIMES_WIDTH, _RATE_TIMES_WIDTH = 8.0, 0.5


@dataclass(frozen=True, kw_only=True)
class HeadSettings(MemorySettings):
    """How a `PromptedHead` is built and how it adapts."""

    start: Literal["means", "learned"] = setting(
        "means", "Start the head from the class means, or from meta-learned weights."
    )
    mean_scale: float | None = setting(
        None, "Initial scale k of the class-mean start; unset is 8 / width.", least=1e-12
    )
    hidden: int = setting(0, "Width of a linear layer before the merge; 0 for none.", least=0)
    merge: Literal["gate", "shift"] = setting("gate", "How the prompt acts on the features.")
    prompt_size: int = setting(64, "Dimensions of the prompt; 0 for no prompt.", least=0)
    prompt_init: Literal["unit", "linear"] = setting(
        "unit", "Draw prompt_weight from N(0, 1/P), or as nn.Linear on [features, prompt] does."
    )
    bayes: bool = setting(
        True, "Learn a posterior over the prompt; false learns a point, with no KL or modulation."
    )
    rho_init: float = setting(-2.0, "Initial rho; the posterior's deviation is softplus(rho).")
    prior_weight: float = setting(0.5, "Weight of the prior's narrow Gaussian.", least=0, most=1)
    prior_narrow: float = setting(1.0, "Deviation of the prior's narrow Gaussian.", least=1e-6)
    prior_wide: float = setting(3.0, "Deviation of the prior's wide Gaussian.", least=1e-6)
    inner_steps: int = setting(4, "Gradient steps on each support set.", least=0, at_test=True)
    head_lr: float | None = setting(
        None, "The head's inner rate; unset is 0.5 / width.", least=0, at_test=True
    )
    prompt_lr: float = setting(1.0, "The prompt's inner rate.", least=0, at_test=True)
    train_modulation: Literal["none", "soft", "hard"] = setting(
        "soft", "How uncertainty sets the prompt's rate in training."
    )
    modulation: Literal["none", "soft", "hard", "frozen"] = setting(
        "soft", "The same at test; frozen sets the prompt's rate to zero.", at_test=True
    )
    soft_gain: float = setting(
        8.0,
        "Factor on prompt_lr under soft modulation; about 1/sigma keeps the mean rate.",
        least=0,
        at_test=True,
    )
    gamma: float | None = setting(
        None, "Signal-to-noise threshold of hard modulation; unset adapts half.", at_test=True
    )
    sample_at_test: bool = setting(
        False, "Sample the prompt at test, instead of taking the posterior mean.", at_test=True
    )
    first_order: bool = setting(False, "Treat each inner gradient as a constant.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.memory_size and not self.prompt_size:
            raise UapmlError("the task memory stores prompts; set prompt_size, or memory_size to 0")


class PromptedHead(nn.Module):
    """A classifier that adapts a Bayesian prompt and a linear head to each support set.

    In training mode it samples the prompt (UAPML's Algorithm 1). In evaluation mode it follows
    the test settings (Algorithm 2), which by default start from the posterior mean.

    With `memory_size`, it then pulls the prompt towards that of the most similar task that
    `remember` has stored, and adapts further (PAML's Eq. 2 to 4).

    Args:
        features: Width of the backbone's output.
        ways: Classes in a task. With the class-mean start, a call may give another number.
        settings: The settings to start from; the defaults if None.
        **changes: Fields of `HeadSettings` to change, such as `merge="shift"`.
    """

    def __init__(
        self, features: int, ways: int, settings: HeadSettings | None = None, **changes: Any
    ) -> None:
        super().__init__()
        check_known("setting", changes, HeadSettings.specs())
        self.settings = settings = replace(settings or HeadSettings(), **changes)
        self.features, self.ways = features, ways
        width, size = settings.hidden or features, settings.prompt_size
        self.projection = nn.Linear(features, width) if settings.hidden else None

        self.head_weight = self.head_bias = self.log_mean_scale = None
        if settings.start == "learned":
            layer = nn.Linear(width, ways)
            self.head_weight, self.head_bias = layer.weight, layer.bias
        else:
            # Learned as a logarithm: k is small, and Adam's steps would carry it below zero.
            scale = settings.mean_scale or _SCALE_TIMES_WIDTH / width
            self.log_mean_scale = nn.Parameter(torch.tensor(math.log(scale)))

        self.mu = self.rho = self.prompt_weight = None
        if size:
            self.mu = nn.Parameter(torch.zeros(size))
            self.rho = nn.Parameter(torch.full((size,), settings.rho_init))
            self.prompt_weight = nn.Parameter(torch.empty(width, size))
            if settings.prompt_init == "unit":
                nn.init.normal_(self.prompt_weight, std=1 / math.sqrt(size))
            else:
                bound = 1 / math.sqrt(features + size)
                nn.init.uniform_(self.prompt_weight, -bound, bound)

        capacity = settings.memory_size
        self.memory = TaskMemory(capacity, size, ways) if capacity else None

        # Worked out once, since a whole call takes only a fraction of a millisecond.
        self._train_options = _options(settings, width, settings.train_modulation)
        self._test_options = _options(settings, width, settings.modulation)

    @property
    def mean_scale(self) -> Tensor | None:
        """The scale k of the class-mean start; None for a learned start."""
        logarithm = self.log_mean_scale
        return None if logarithm is None else logarithm.exp()

    def forward(
        self,
        support: Tensor,  # [B, N, features] or [N, features]
        labels: Tensor,  # [B, N] or [N]; -100 marks padding
        query: Tensor | None = None,  # [B, Q, features] or [Q, features]
        *,
        ways: int | None = None,
        generator: torch.Generator | None = None,
    ) -> Adapted:
        """Adapt to each support set and classify its queries."""
        projection, memory = self.projection, self.memory
        if projection is not None:
            support = projection(support)
            query = None if query is None else projection(query)
        sample = self.settings.bayes and (self.training or self.settings.sample_at_test)
        if memory is None:
            return self._adapt(support, labels, query, ways, sample, generator)

        first = self._adapt(support, labels, None, ways, sample, generator)
        prompt, search = first.prompt, self.settings.search
        assert prompt is not None
        if search != "off" and len(memory):
            if search == "random":
                index = memory.draw(prompt.shape[:-1], generator)
            else:
                index = self._search(first, support, labels, memory, 1)[1][..., 0]
            stored = memory.stored[index]
            with torch.no_grad():
                own, other = (
                    self._carry_on(first, s, support, labels, support, 0) for s in (prompt, stored)
                )
            assert own.logits is not None
            assert other.logits is not None
            prompt = prompt + pull(prompt, stored, own.logits, other.logits, labels)
        second = self._carry_on(first, prompt, support, labels, query, self.settings.second_steps)
        return second._replace(kl=first.kl)

    @torch.no_grad()
    def task_prompt(self, support: Tensor, labels: Tensor, *, ways: int | None = None) -> Tensor:
        """The prompts [B, P] to remember these tasks by: adapted from the mean, with no pull.

        A sampled prompt is mostly its noise, and a search among those finds tasks by chance.
        """
        self._memory()
        prompt = self._from_mean(support, labels, ways)[1].prompt
        assert prompt is not None
        return prompt

    def remember(self, prompts: Tensor, classes: Tensor | None = None) -> None:
        """Store what `task_prompt` gave, and any numbers [B, ways] that name the tasks' classes.

        A call of the head never stores anything, so a task cannot find itself.
        """
        self._memory().store(prompts, classes)

    @torch.no_grad()
    def similar(
        self, support: Tensor, labels: Tensor, *, ways: int | None = None, k: int = 1
    ) -> Matches:
        """The `k` stored tasks most like each support set, or all if there are fewer."""
        memory = self._memory()
        support, first = self._from_mean(support, labels, ways)
        k = min(k, memory.capacity)
        return memory.matches(*self._search(first, support, labels, memory, k))

    def extra_repr(self) -> str:
        return f"features={self.features}, ways={self.ways}, start={self.settings.start}"

    def _adapt(
        self,
        support: Tensor,
        labels: Tensor,
        query: Tensor | None,
        ways: int | None,
        sample: bool,
        generator: torch.Generator | None,
    ) -> Adapted:
        if ways is None:
            ways = self.ways
        elif ways != self.ways and self.head_weight is not None:
            raise UapmlError(
                f"ways is {ways} but the head was learned for {self.ways} classes; "
                f"use {self.ways} ways, or train with start=means"
            )
        mu = self.mu
        return inner_step(
            support,
            labels,
            query,
            head_weight=self.head_weight,
            head_bias=self.head_bias,
            ways=ways,
            mean_scale=self.mean_scale,
            mu=mu,
            rho=self.rho,
            prompt_weight=self.prompt_weight,
            prompt=None if sample else mu,
            generator=generator,
            **(self._train_options if self.training else self._test_options),
        )

    def _from_mean(
        self, support: Tensor, labels: Tensor, ways: int | None
    ) -> tuple[Tensor, Adapted]:
        """The support set as it enters the merge, and the first phase without noise."""
        if self.projection is not None:
            support = self.projection(support)
        return support, self._adapt(support, labels, None, ways, sample=False, generator=None)

    def _carry_on(
        self,
        first: Adapted,
        prompt: Tensor,
        support: Tensor,
        labels: Tensor,
        query: Tensor | None,
        steps: int,
    ) -> Adapted:
        """More steps, from the heads of `first` and from `prompt`."""
        options = dict(self._train_options if self.training else self._test_options)
        options["steps"] = steps
        return inner_step(
            support,
            labels,
            query,
            head_weight=first.head_weight,
            head_bias=first.head_bias,
            mu=self.mu,
            rho=self.rho,
            prompt_weight=self.prompt_weight,
            prompt=prompt,
            **options,
        )

    def _search(
        self, first: Adapted, support: Tensor, labels: Tensor, memory: TaskMemory, k: int
    ) -> tuple[Tensor, Tensor]:
        assert first.prompt is not None
        assert self.prompt_weight is not None
        return task_search(
            support,
            first.prompt,
            memory.stored,
            prompt_weight=self.prompt_weight,
            head_weight=first.head_weight,
            head_bias=first.head_bias,
            merge=self.settings.merge,
            labels=labels,
            k=k,
        )

    def _memory(self) -> TaskMemory:
        if self.memory is None:
            raise UapmlError(NO_MEMORY)
        return self.memory


def _options(settings: HeadSettings, width: int, modulation: str) -> dict[str, Any]:
    """The arguments of `inner_step` that are the same in every call."""
    options: dict[str, Any] = {
        "steps": settings.inner_steps,
        "lr": _RATE_TIMES_WIDTH / width if settings.head_lr is None else settings.head_lr,
        "first_order": settings.first_order,
    }
    if settings.prompt_size:
        if not settings.bayes and modulation != "frozen":
            modulation = "none"
        gain = {"frozen": 0.0, "soft": settings.soft_gain}.get(modulation, 1.0)
        options.update(
            prompt_lr=gain * settings.prompt_lr,
            merge=settings.merge,
            modulation="none" if modulation == "frozen" else modulation,
            gamma=settings.gamma,
            prior=(settings.prior_weight, settings.prior_narrow, settings.prior_wide),
        )
    return options
