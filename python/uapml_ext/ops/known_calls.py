"""Skips inner_step's checks for arguments like some that have passed them.

The checks read only shapes, dtypes, devices and settings, which a training loop repeats. At the
usual sizes they take a quarter of a call without gradients.
"""

from collections.abc import Callable
from inspect import signature
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from uapml_ext.ops.native import describe
from uapml_ext.reference.inner_call import InnerCall, check_call
from uapml_ext.reference.posterior import draw_noise

_POSITIONS = {name: i for i, name in enumerate(signature(check_call).parameters)}
# A rate that follows a schedule never repeats.
_MOST_PLANS = 256


class _Plan(NamedTuple):
    """How to get the checked call from the arguments, followed by `constants` and drawn noise."""

    pick: Callable[[tuple[Any, ...]], Any]
    constants: tuple[Any, ...]
    noise_shape: tuple[int, ...] | None


_plans: dict[bytes | None, _Plan] = {}


def checked(*arguments: Any) -> InnerCall:
    """The same as `check_call(*arguments)`."""
    key = describe(arguments)
    if plan := _plans.get(key):
        pick, constants, shape = plan
        noise = shape and draw_noise(arguments[0], shape, arguments[0].dtype)
        return InnerCall._make(pick((*arguments, *constants, noise)))
    call = check_call(*arguments)
    if key is not None and (plan := _plan(arguments, call)):
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        _plans[key] = plan
    return call


def _plan(arguments: tuple[Any, ...], call: InnerCall) -> _Plan | None:
    """None if the checks had to convert or reshape a tensor."""
    places: list[int] = []
    constants: list[Any] = []
    noise_shape = None
    for name, value in call._asdict().items():
        if not isinstance(value, Tensor):
            places.append(len(arguments) + len(constants))
            constants.append(value)
        elif value is arguments[_POSITIONS[name]]:
            places.append(_POSITIONS[name])
        elif name == "noise" and arguments[_POSITIONS[name]] is None:
            places.append(-1)
            noise_shape = tuple(value.shape)
        else:
            return None
    return _Plan(itemgetter(*places), tuple(constants), noise_shape)
