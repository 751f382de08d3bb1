"""Checks for the optional dependencies, which a minimal node installation omits."""

from importlib.util import find_spec
from typing import Literal

from dtnd.errors import UserError

_MODULES_BY_EXTRA = {"study": ("scipy", "matplotlib", "sklearn"), "dask": ("distributed",)}


def require_extra(extra: Literal["study", "dask"], feature: str) -> None:
    """Raise UserError unless the package extra `extra` is installed. The message names `feature`."""
    for module in _MODULES_BY_EXTRA[extra]:
        if not find_spec(module):
            raise UserError(f"{feature} needs {module}, which is not installed; install 'dtnd[{extra}]'")
