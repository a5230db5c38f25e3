"""Every workaround for XLA's CPU backend. None of them changes a program for another backend."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxopt_notes._core import jaxprs, trees

P = ParamSpec("P")
R = TypeVar("R")

_UNTHREADED = 8000  # numbers, up to which OpenBLAS factorizes on one thread
_WIDEST_PANEL = 31  # it starts threads for a triangular system of 32 × 32
_SMALL_PROBLEM = 1_000_000  # numbers, in the parameters and the data
_LONGEST_IN_PANELS = 360  # rows; beyond that, LAPACK's own blocks gain more than its threads cost
_WORTH_A_BRANCH = 2**14  # numbers
_CONVOLUTION = core.primitives.conv_general_dilated_p


def is_in_use() -> bool:
    return jax.default_backend() == "cpu"


def has_free_loops() -> bool:
    """Whether a loop may take its length from an array, so that one program serves all lengths.

    A GPU would wait for the host at every turn of such a loop.
    """
    return is_in_use()


def options_for_many_kernels(arguments: Any) -> tuple[tuple[str, Any], ...]:
    """A solver has hundreds of small kernels, which the older emitters compile in half the time.

    For a large model they take twice as long instead. JAX 0.11 has no such choice, and a program
    inside a user's transformation cannot have options.
    """
    size = sum(x.size for x in jax.tree.leaves(arguments) if trees.is_array(x))
    if not is_in_use() or jax.__version_info__ >= (0, 11) or size > _SMALL_PROBLEM:
        return ()
    is_nested = trees.is_traced((arguments, jax.lax.create_token()))
    return () if is_nested else (("xla_cpu_use_fusion_emitters", False),)


def only_if(flag: jax.Array, change: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """``change(x)`` or ``x``. A branch costs a CPU nothing, and other devices a wait."""
    if is_in_use():
        return jax.lax.cond(flag, change, lambda x: x, x)
    return jnp.where(flag, change(x), x)


def branch_beats_a_pass(x: jax.Array) -> bool:
    """Whether to spare a pass over ``x`` by a branch, at which other devices would wait."""
    return is_in_use() and x.size >= _WORTH_A_BRANCH


def zeroed_at(rows: jax.Array, index: jax.Array) -> jax.Array:
    """With 0 at one place in each row. A CPU writes that in place, and sums it the faster."""
    if not is_in_use():
        return jnp.where(jax.nn.one_hot(index, rows.shape[-1], dtype=bool), 0, rows)
    zeroed = functools.partial(jax.lax.dynamic_update_index_in_dim, axis=0)
    zeros = jnp.zeros_like(index, rows.dtype)
    return jnp.vectorize(zeroed, signature="(n),(),()->(n)")(rows, zeros, index)


def hidden_range(count: int, vector: jax.Array) -> list[Any]:
    """0, 1, …, count − 1, where XLA cannot see that they are constants.

    It compiles a kernel for each constant offset, at 10 ms apiece, but only one for each shape
    if the offsets are variables. It sees through a barrier, though not through a branch.
    """
    numbers = [np.int32(i) for i in range(count)]
    if count == 1 or not is_in_use() or not trees.is_traced(vector):
        return numbers
    return jax.lax.cond(vector[0] == 0, lambda: numbers, lambda: numbers)


def orthonormalized(matrix: jax.Array) -> jax.Array:
    """The Q of a square matrix's QR factorization, by Householder's method a panel at a time.

    For a larger array LAPACK starts threads, which go on spinning after the call and take the cores
    from XLA's. That can halve the speed of the steps that follow.
    """
    size = len(matrix)
    if not is_in_use() or not _UNTHREADED < size * size <= _LONGEST_IN_PANELS**2:
        return jnp.linalg.qr(matrix)[0]
    panels = -(-size // min(_UNTHREADED // size, _WIDEST_PANEL))
    width = -(-size // panels)
    unit = jnp.eye(size, width, dtype=matrix.dtype)

    def reflect(index: jax.Array, both: jax.Array) -> jax.Array:
        """``both`` is the matrix beside Qᴴ. A block of reflections is I − V·T·Vᴴ."""
        start = index * width
        panel = jax.lax.dynamic_slice(
            jnp.pad(both, ((0, size), (0, 0))), (start, start), unit.shape
        )
        vectors, factors = jnp.linalg.qr(panel, mode="raw")
        v = jnp.tril(vectors.T, -1) + unit
        v = jax.lax.dynamic_slice_in_dim(jnp.pad(v, ((size, 0), (0, 0))), size - start, size)
        t = jnp.linalg.solve(
            unit[:width] + factors[:, None] * jnp.triu(v.T.conj() @ v, 1), jnp.diag(factors)
        )
        return both - v @ ((v @ t).T.conj() @ both)

    both = jnp.hstack([matrix, jnp.eye(size, dtype=matrix.dtype)])
    return jax.lax.fori_loop(0, panels, reflect, both)[:, size:].T.conj()


def convolves_slowly(program: Any) -> bool:
    """XLA has a fast kernel only for channels-last convolutions, and converts none inside a loop.

    The backward pass of any convolution has another layout, so a training step in a loop runs 50
    to 100 times slower.
    """
    return is_in_use() and _CONVOLUTION.name in jaxprs.primitives(program)


def with_fast_convolutions(fn: Callable[P, R]) -> Callable[P, R]:
    """``fn``, with every convolution that it traces made channels-last. For use under ``jit``."""

    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        program, shapes = jax.make_jaxpr(lambda: fn(*args, **kwargs), return_shape=True)()
        outputs = core.jaxpr_as_fun(_converted(program))()
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return run


def _converted(node: Any) -> Any:
    """A program, or any parameter of an equation, with the programs in it converted."""
    if isinstance(node, core.Jaxpr):
        return node.replace(eqns=[_converted_equation(equation) for equation in node.eqns])
    if isinstance(node, core.ClosedJaxpr):
        return node.replace(jaxpr=_converted(node.jaxpr))
    return tuple(map(_converted, node)) if type(node) is tuple else node


def _converted_equation(equation: Any) -> Any:
    if equation.primitive is not _CONVOLUTION:
        return equation.replace(params={key: _converted(x) for key, x in equation.params.items()})
    convolve = jax.jit(functools.partial(_channels_last, equation.params))
    (call,) = jax.make_jaxpr(convolve)(*(operand.aval for operand in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _channels_last(params: dict[str, Any], image: jax.Array, kernel: jax.Array) -> jax.Array:
    # A spec lists the positions of the batch or output axis, the input axis, then the spatial ones.
    old, last = params["dimension_numbers"], image.ndim - 1
    images = (0, last, *range(1, last))
    new = jax.lax.ConvDimensionNumbers(images, (last, last - 1, *range(last - 1)), images)
    output = _CONVOLUTION.bind(
        jnp.moveaxis(image, old.lhs_spec, new.lhs_spec),
        jnp.moveaxis(kernel, old.rhs_spec, new.rhs_spec),
        **{**params, "dimension_numbers": new, "out_sharding": None},
    )
    return jnp.moveaxis(output, new.out_spec, old.out_spec)
