"""Progress bars."""

import sys
from typing import Any

import jax


def progress_bar(wanted: bool | None, **options: Any) -> Any:
    """By default the first process draws it, on a terminal or in a notebook."""
    from tqdm import tqdm  # here, to keep importing the package quick

    if wanted is None and jax.process_index() == 0:
        return tqdm(disable=False if _is_in_notebook() else None, **options)
    return tqdm(disable=not wanted, **options)


def _is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
