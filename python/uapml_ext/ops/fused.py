"""Joins a pair of kernels and their twin to autograd, torch.compile and torch.func."""

from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

from uapml_ext.ops.native import launch
from uapml_ext.reference.arguments import Prior

_LIBRARY = torch.library.Library("uapml_ext", "FRAGMENT")
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    bool: "bool",
    str: "str",
    float: "float",
    float | None: "float?",
    Prior: "float[]",
}
_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))

Outputs = tuple[Tensor, ...]


class FusedOp:
    """An op on a checked call: a named tuple whose tensors come first.

    `allocate(call, record)` returns the empty outputs. If the op `has_tape`, one more follows them,
    which holds what the backward kernel needs when `record` is true. `twin(*call)` computes the
    outputs in plain PyTorch, for whatever the kernels do not cover.
    """

    def __init__(
        self,
        name: str,
        call_type: Any,
        allocate: Callable[[Any, bool], Outputs],
        twin: Callable[..., Outputs],
        *,
        has_tape: bool = False,
    ) -> None:
        self.name, self.call_type, self.allocate, self.twin = name, call_type, allocate, twin
        self.has_tape = has_tape
        types = {field: _SCHEMA_TYPES[hint] for field, hint in get_type_hints(call_type).items()}
        self.tensors = sum(kind.startswith("Tensor") for kind in types.values())
        self.constants = (None,) * (len(types) - self.tensors)
        self._register(", ".join(f"{kind} {field}" for field, kind in types.items()))

        def forward(ctx: Any, call: Any, *tensors: Tensor | None) -> Outputs:
            outputs = self._forward(call, True)
            self._save(ctx, tensors, call[self.tensors :], outputs, True)
            return outputs

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            return None, *self._differentiate(ctx, grads, ctx.needs_input_grad[1:])

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self.function: Any = type(name, (torch.autograd.Function,), methods)

    def __call__(self, call: Any) -> Sequence[Tensor]:
        tensors = call[: self.tensors]
        if not (tensors[0].is_cpu or tensors[0].is_cuda):
            return self.twin(*call)
        record = torch.is_grad_enabled() and any(
            [x is not None and x.requires_grad for x in tensors]
        )
        if not torch.compiler.is_compiling():
            if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
                return self.twin(*call)
            # At the usual sizes the dispatcher would take longer than the kernel.
            if _unobserved(tensors):
                return self.function.apply(call, *tensors) if record else self._forward(call, False)
        return self.op(*call, record)

    def _register(self, fields: str) -> None:
        """The same op for torch.compile, torch.export and tensor subclasses."""
        make = self.call_type._make

        def forward(*arguments: Any) -> list[Tensor]:
            return list(self._forward(make(arguments[:-1]), arguments[-1]))

        def forward_fake(*arguments: Any) -> list[Tensor]:
            return list(self.allocate(make(arguments[:-1]), arguments[-1]))

        def backward(*arguments: Any) -> list[Tensor]:
            *call, given, needed = arguments
            found = self._backward(call[: self.tensors], call[self.tensors :], given, needed)
            return [x for x in found if x is not None]

        def backward_fake(*arguments: Any) -> list[Tensor]:
            return [
                x for x in _gradients(arguments[: self.tensors], arguments[-1]) if x is not None
            ]

        def save(ctx: Any, inputs: Any, output: Any) -> None:
            self._save(ctx, inputs[: self.tensors], inputs[self.tensors : -1], output, inputs[-1])

        def differentiate(ctx: Any, grads: Any) -> tuple[Tensor | None, ...]:
            found = self._differentiate(ctx, grads, ctx.needs_input_grad[: self.tensors])
            return *found, *self.constants, None

        self.op = _define(self.name, f"{fields}, bool record", forward, forward_fake)
        self.backward_op = _define(
            f"{self.name}_backward",
            f"{fields}, Tensor?[] given, bool[] needed",
            backward,
            backward_fake,
        )
        torch.library.register_autograd(self.op, differentiate, setup_context=save, lib=_LIBRARY)

    def _forward(self, call: Any, record: bool) -> Outputs:
        outputs = self.allocate(call, record)
        launch(self.name, False, call[: self.tensors], call[self.tensors :], outputs)
        return outputs

    def _backward(
        self, tensors: Any, settings: Any, given: Sequence[Tensor | None], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        gradients = _gradients(tensors, needed)
        launch(self.name, True, tensors, settings, (*given, *gradients))
        return gradients

    def _save(self, ctx: Any, tensors: Any, settings: Any, outputs: Any, record: bool) -> None:
        tape = outputs[-1:] if self.has_tape else ()
        ctx.save_for_backward(*tensors, *tape)
        ctx.mark_non_differentiable(*tape)
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.recorded = settings, record

    def _differentiate(
        self, ctx: Any, grads: Sequence[Tensor | None], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        saved = ctx.saved_tensors
        tensors, tape = saved[: self.tensors], saved[self.tensors :]
        grads = grads[: len(grads) - len(tape)]
        # A kernel's gradient would pass for a constant in a second derivative, and has no rule for
        # a batch of upstream gradients.
        if torch.is_grad_enabled() or not ctx.recorded or _batched(grads):
            return self._differentiate_twin(tensors, ctx.settings, grads, needed)
        given = (*tape, *grads)
        if _unobserved(saved + given):
            return self._backward(tensors, ctx.settings, given, needed)
        found = iter(self.backward_op(*tensors, *ctx.settings, given, needed))
        return [next(found) if need else None for need in needed]

    def _differentiate_twin(
        self, tensors: Any, settings: Any, grads: Sequence[Tensor | None], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views keep the derivatives partial when one input is, or depends on, another.
            views = [x.view_as(x) if need else x for x, need in zip(tensors, needed, strict=True)]
            outputs = self.twin(*views, *settings)
        used = [(y, g) for y, g in zip(outputs, grads, strict=True) if g is not None]
        used = [(y, g) for y, g in used if y.requires_grad]
        if not used:
            return [None] * len(needed)
        found = iter(
            torch.autograd.grad(
                [y for y, _ in used],
                [x for x, need in zip(views, needed, strict=True) if need],
                [g for _, g in used],
                create_graph=create_graph,
                materialize_grads=True,
            )
        )
        return [next(found) if need else None for need in needed]


def _define(name: str, fields: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _LIBRARY.define(f"{name}({fields}) -> Tensor[]")
    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(name, kernel, device)
    torch.library.register_fake(f"uapml_ext::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.uapml_ext, name).default


def _gradients(tensors: Any, needed: Sequence[bool]) -> list[Tensor | None]:
    return [
        torch.empty_like(x, memory_format=torch.contiguous_format) if need else None
        for x, need in zip(tensors, needed, strict=True)
    ]


def _unobserved(tensors: Sequence[Tensor | None]) -> bool:
    """Whether no tracer, dispatch mode or tensor subclass has to see the op."""
    return _PLAIN.issuperset(map(type, tensors)) and not (
        torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state()
    )


def _batched(grads: Sequence[Tensor | None]) -> bool:
    return torch._C._are_functorch_transforms_active() or any(
        [g is not None and torch._C._functorch.is_legacy_batchedtensor(g) for g in grads]
    )
