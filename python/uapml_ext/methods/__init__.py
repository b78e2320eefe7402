"""Few-shot methods. Each is one file, and one line of `METHODS`."""

from uapml_ext.methods import paml, uapml
from uapml_ext.methods.base import Method, Outcome
from uapml_ext.settings import check_known

METHODS: dict[str, type[Method]] = {
    "uapml": uapml.Uapml,
    "paml": paml.Paml,
}

__all__ = ["METHODS", "Method", "Outcome", "method_named"]


def method_named(name: str) -> type[Method]:
    check_known("method", [name], METHODS)
    return METHODS[name]
