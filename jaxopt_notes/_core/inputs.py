"""The one check of what users pass as numbers: lists, NumPy, pandas and other libraries' arrays."""

import itertools
import sys
from typing import Any

import jax
import numpy as np

from jaxopt_notes._core import trees
from jaxopt_notes._core.trees import Path, Tree

# float32 destroys a column if its rounding error exceeds both of these shares: of the column's
# spread, which dense grids near 0 stay below, and of the change from one row to the next.
_OF_SPREAD, _OF_CHANGE = 1e-4, 1e-2
_NARROW = 1e-2  # a range of more than this share of its values has no such error
_FEWEST_ROWS, _SAMPLED_ROWS = 4, 64
_IN_64_BITS = "or call jax.config.update('jax_enable_x64', True) first"


def is_instance(node: Any, library: str, name: str) -> bool:
    """Without importing the library: if the user has not, nothing can be of its classes."""
    return isinstance(node, getattr(sys.modules.get(library), name, ()))


def _list_depth(node: Any) -> int | None:
    """0 for a number, 1 for a list or plain tuple of numbers, and so on; else ``None``."""
    if isinstance(node, int | float | complex | np.number):
        return 0
    if type(node) not in (list, tuple) or not node or (depth := _list_depth(node[0])) is None:
        return None
    if not depth:
        return 1 if all(isinstance(x, int | float | complex | np.number) for x in node) else None
    # A pair (inputs, targets) of lists is not one array, so only lists nest.
    alike = all(_list_depth(row) == depth and len(row) == len(node[0]) for row in node)
    return depth + 1 if type(node) is list and alike else None


def is_number_list(node: Any) -> bool:
    return bool(_list_depth(node))


def is_table(node: Any) -> bool:
    return hasattr(node, "to_numpy")


def is_array_like(node: Any) -> bool:
    sparse = is_instance(node, "scipy.sparse", "sparray") or is_instance(
        node, "scipy.sparse", "spmatrix"
    )
    return sparse or is_number_list(node) or (hasattr(node, "__array__") and not callable(node))


def as_array(x: Any, name: str) -> Any:
    """A JAX array as it is, and anything else as a NumPy array of numbers."""
    if isinstance(x, jax.Array):
        return x
    if np.ma.is_masked(x):
        raise ValueError(
            f"{name} is a masked array, and JAX would use the values under its mask; drop those "
            "rows, or pass x.filled(0) and give the loss the weights ~x.mask"
        )
    if hasattr(x, "toarray"):
        raise TypeError(
            f"{name} is a SciPy sparse matrix; pass x.toarray(), or a stream of dense batches"
        )
    if is_instance(x, "torch", "Tensor"):
        x = x.detach().cpu()
        x = x.float() if x.is_floating_point() and x.element_size() < 4 else x
    array = np.asarray(x)
    # A pandas table whose columns are all numeric gives objects if they are of different kinds.
    if array.dtype == object and is_table(x):
        columns = x.dtypes if x.ndim == 2 else [x.dtype]
        if all(column.kind in "biuf" for column in columns):
            array = x.to_numpy(float, na_value=np.nan)
    if array.dtype.kind in "OSUMm":
        raise TypeError(f"{name} holds {array.dtype}, not numbers")
    return array


def as_data(x: Any, name: str) -> Any:
    """``as_array``, for measurements, whose differences must survive JAX's precision."""
    array = as_array(x, name)
    check_32_bits(array, name)
    return array


def with_arrays(tree: Tree, name: str, convert: Any = as_data) -> Tree:
    """``tree`` with an array for each leaf that is like one. Other leaves stay."""

    def converted(path: Path, x: Any) -> Any:
        if isinstance(x, jax.Array) or not is_array_like(x):
            return x
        return convert(x, f"{name} '{trees.name_of(path)}'" if path else name)

    return jax.tree.map_with_path(converted, tree, is_leaf=is_number_list)


def on_device(x: Any) -> Any:
    """A NumPy array as JAX's, apart from the original, which its owner may change."""
    if not isinstance(x, np.ndarray | np.generic):
        return x
    return jax.device_put(np.array(x, jax.dtypes.canonicalize_dtype(x.dtype)))


def captured_name(x: Any) -> str:
    return f"an array of shape {x.shape} that the function reads"


def check_32_bits(x: Any, name: str) -> None:
    """Refuse an array that JAX is about to spoil by converting it."""
    if not isinstance(x, np.ndarray) or not x.size:
        return
    narrow = jax.dtypes.canonicalize_dtype(x.dtype)
    if narrow == x.dtype:
        return
    if x.dtype.kind in "iu" and (x.min() < np.iinfo(narrow).min or x.max() > np.iinfo(narrow).max):
        raise ValueError(
            f"{name} holds integers beyond 32 bits, which JAX would wrap around; convert them to "
            f"floats, number them from 0, {_IN_64_BITS}"
        )
    if x.dtype.kind == "f" and x.ndim and len(x) >= _FEWEST_ROWS:
        _check_variation(x[:, None] if x.ndim == 1 else x, name)


def _check_variation(x: np.ndarray, name: str) -> None:
    with np.errstate(all="ignore"):
        size, width = _extent(x)
        if 0 < size.max() < np.finfo(np.float32).tiny:
            raise ValueError(f"{name} is too small for float32; rescale it, {_IN_64_BITS}")
        columns = x[:, (width < _NARROW * size) & (size > np.finfo(np.float32).tiny)]
        columns = columns[np.isfinite(columns.astype(np.float32)).all(1)]
        if len(columns) < _FEWEST_ROWS or not columns.size:
            return
        error, spread = (columns.astype(np.float32) - columns).std(0), columns.std(0)
        change, centre = np.sqrt((np.diff(columns, axis=0) ** 2).mean(0)), columns.mean(0)
    varies = spread > 64 * np.finfo(x.dtype).eps * abs(centre)  # by more than its own rounding
    for i in np.flatnonzero(varies & (error > _OF_SPREAD * spread) & (error > _OF_CHANGE * change)):
        raise ValueError(
            f"{name} varies by {spread[i]:.2g} around {centre[i]:.6g}, and float32 would lose "
            f"those digits; subtract that offset, {_IN_64_BITS}"
        )


def _extent(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The largest size and the range of each column, in a sample of the rows."""
    sample = x[:: -(-len(x) // _SAMPLED_ROWS)]
    low, high = np.fmin.reduce(sample), np.fmax.reduce(sample)
    return np.maximum(-low, high), high - low


def may_be_spoiled(x: Any) -> bool:
    """Whether a 32-bit array looks like what is left of one that ``check_32_bits`` refuses."""
    if not isinstance(x, np.ndarray) or not x.size or not x.ndim:
        return False
    if x.dtype.kind in "iu":
        return bool(x.max() > 2**24 or x.min() < -(2**24))
    if x.dtype != np.float32 or len(x) < _FEWEST_ROWS:
        return False
    with np.errstate(all="ignore"):
        size, width = _extent(x)
        return bool(((width < _NARROW * size) & ((width > 0) | (size > 2**10))).any())


def label_axes(tree: Tree, name: str) -> list[tuple[str, Any]]:
    """The index and the columns of each pandas object, with words for them."""
    return [
        (f"the {kind} of {name}" + f" '{trees.name_of(path)}'" * bool(path), axis)
        for path, x in jax.tree.leaves_with_path(tree, is_number_list)
        if is_table(x)
        for kind, axis in zip(("index", "columns"), getattr(x, "axes", ()), strict=False)
    ]


def check_labels(axes: list[tuple[str, Any]]) -> None:
    """Numbers are matched by position, so the same labels must not stand in two orders."""
    for (first, a), (second, b) in itertools.combinations(axes, 2):
        if len(a) == len(b) and not a.equals(b) and a.isin(b).all() and b.isin(a).all():
            raise ValueError(
                f"{first} and {second} have the same labels in different orders; align them with "
                "reindex(), or pass to_numpy() to match them by position"
            )
