"""Few-shot learning for PyTorch on fused C++ and CUDA kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uapml_ext import backbones as backbones
    from uapml_ext import reference as reference
    from uapml_ext.errors import UapmlError as UapmlError
    from uapml_ext.head import HeadSettings as HeadSettings
    from uapml_ext.head import PromptedHead as PromptedHead
    from uapml_ext.ops import Adapted as Adapted
    from uapml_ext.ops import inner_step as inner_step
    from uapml_ext.ops import modulated_update as modulated_update
    from uapml_ext.ops import sample_prompt as sample_prompt

# Each name is imported on first use, so that `uapml --help` does not load torch.
_EXPORTS = {
    "Adapted": "ops",
    "HeadSettings": "head",
    "PromptedHead": "head",
    "UapmlError": "errors",
    "inner_step": "ops",
    "modulated_update": "ops",
    "sample_prompt": "ops",
}
_SUBMODULES = ("backbones", "ops", "reference")

__all__ = [*_EXPORTS, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
