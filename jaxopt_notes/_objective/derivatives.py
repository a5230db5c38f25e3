"""Derivatives by whichever mode a function has.

A ``custom_vjp``, as in ``odeint`` and diffrax, has no forward mode, and a ``while_loop`` has no
reverse mode. A function that has a gradient may still have no second derivative.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jax.interpreters.partial_eval import dce_jaxpr

from jaxopt_notes._core import checks, jaxprs, trees
from jaxopt_notes._core.coordinates import Coordinates
from jaxopt_notes._core.tracing import UNSUPPORTED
from jaxopt_notes._core.trees import Tree

Function = Callable[[jax.Array], jax.Array]

_ROWS_PER_BLOCK = 32
_GROWTH = 16  # of a difference step that shows too little


class Local(NamedTuple):
    """A function near one point."""

    value: jax.Array
    gradient: jax.Array
    product: Function  # with the Hessian
    eps: float  # the relative error of the products


def dependence(fn: Callable[..., list[Tree]], *args: Tree) -> list[set[int]]:
    """For each entry of the list that ``fn`` returns, the arguments that it is computed from."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)

    def owners(parts: Any) -> np.ndarray:
        return np.repeat(np.arange(len(parts)), [len(jax.tree.leaves(part)) for part in parts])

    sources, results = owners(args), owners(shapes)
    used = (dce_jaxpr(traced.jaxpr, (results == i).tolist())[1] for i in range(len(shapes)))
    return [{*sources[np.array(flags[-len(sources) :], bool)].tolist()} for flags in used]


def _linearize(fn: Callable[[Tree], Tree], x: Tree) -> tuple[Tree, Callable[[Tree], Tree]]:
    y, push = jax.linearize(fn, x)
    _check_forward_mode(push, x)
    return y, push


def _check_forward_mode(push: Callable[[Tree], Tree], x: Tree) -> None:
    # JAX leaves this primitive for a custom_vjp, and objects to it only when compiling.
    if "custom_lin" in jaxprs.primitives(jax.make_jaxpr(push)(x)):
        raise TypeError("a custom_vjp has no forward mode")


def _rows(linear: Callable[[jax.Array], Tree], like: jax.Array, columns: int) -> Tree:
    """``linear`` of each unit vector, stacked."""
    advice = "the function lacks the mode of differentiation that needs none; only= varies fewer"
    checks.matrix_fits(like.size, columns, like.dtype, advice)
    return jax.lax.map(
        lambda i: linear(jax.nn.one_hot(i, like.size, dtype=like.dtype)),
        jnp.arange(like.size),
        batch_size=min(like.size, _ROWS_PER_BLOCK),
    )


def linearized(fn: Callable[[Tree], Tree], x: Tree) -> tuple[Tree, Callable[[Tree], Tree]]:
    """``jax.linearize``; without a forward mode, the reverse one transposed, or else its matrix."""
    with contextlib.suppress(*UNSUPPORTED):
        return _linearize(fn, x)
    y, pull_back = jax.vjp(fn, x)
    with contextlib.suppress(*UNSUPPORTED, AssertionError):  # which says that a step is not linear
        transposed = jax.linear_transpose(lambda w: pull_back(w)[0], y)
        jax.eval_shape(transposed, x)
        return y, lambda v: transposed(v)[0]
    flat, unravel = ravel_pytree(y)
    size = ravel_pytree(x)[0].size
    jacobian = _rows(lambda w: ravel_pytree(pull_back(unravel(w)))[0], flat, size)
    return y, lambda v: unravel((jacobian @ ravel_pytree(v)[0]).astype(flat.dtype))


def jacobian_of(fn: Function, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A vector function's value and its Jacobian."""
    y, push = linearized(fn, x)
    return y, jax.vmap(push, out_axes=1)(jnp.eye(x.size, dtype=x.dtype))


def has_reverse_mode(fn: Callable[[Tree], Tree], x: Tree) -> bool:
    def gradient(x: Tree) -> Tree:
        y, pull_back = jax.vjp(lambda x: trees.float_arrays(fn(x)), x)
        return pull_back(y)

    try:
        jax.eval_shape(gradient, x)
    except UNSUPPORTED:
        return False
    return True


def by_forward_mode(fn: Callable[..., Tree], *args: Tree) -> Tree:
    """``fn(*args)``, with derivatives from its Jacobian, which takes a pass for each input."""
    leaves, structure = jax.tree.flatten(args)

    def plain(*leaves: Any) -> Tree:
        return fn(*jax.tree.unflatten(structure, leaves))

    def rule(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Tree, Tree]:
        varied = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def jacobian(*primals: Any) -> Tree:
            x, unravel = ravel_pytree({i: primals[i] for i in varied})

            def of_vector(x: jax.Array) -> Tree:
                return trees.float_arrays(plain(*(dict(enumerate(primals)) | unravel(x)).values()))

            def push(v: jax.Array) -> Tree:
                return jax.jvp(of_vector, (x,), (v,))[1]

            try:
                _check_forward_mode(push, x)
            except UNSUPPORTED as error:
                raise TypeError(
                    "the function has no derivatives: a while_loop rules out reverse mode, and a "
                    "custom_vjp or a callback forward mode; make the loop a scan of fixed length"
                ) from error
            return _rows(push, x, Coordinates(jax.eval_shape(of_vector, x)).size)

        def change(y: jax.Array, rows: jax.Array | None) -> Any:
            if rows is None:
                return np.zeros(y.shape, jax.dtypes.float0)
            return jnp.tensordot(ravel_pytree(varied)[0], rows, 1, precision="highest").astype(
                y.dtype
            )

        output = wrapped(*primals)
        return output, jax.tree.map(change, output, by_forward_mode(jacobian, *primals))

    wrapped = jax.custom_jvp(plain)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped(*leaves)


def second_order(
    fn: Function, x: Tree, inset: Callable[[jax.Array, Any], jax.Array] = lambda x, _: x
) -> Local:
    """Forward over reverse mode, or reverse mode twice, or else differences of gradients.

    ``inset(x, margin)`` is the nearest point around which ``fn`` may be evaluated.
    """
    eps, both = float(jnp.finfo(Coordinates(x).dtype).eps), jax.value_and_grad(fn)
    with contextlib.suppress(*UNSUPPORTED):
        (value, gradient), push = _linearize(both, x)
        return Local(value, gradient, lambda v: push(v)[1], eps)
    with contextlib.suppress(*UNSUPPORTED):
        gradient, pull_back, value = jax.vjp(lambda x: both(x)[::-1], x, has_aux=True)
        jax.eval_shape(pull_back, x)
        return Local(value, gradient, lambda v: pull_back(v)[0], eps)
    value, gradient = both(x)
    flat, unravel = ravel_pytree(x)
    product = _by_differences(jax.grad(lambda x: fn(unravel(x))), flat, value, inset)
    return Local(value, gradient, lambda v: unravel(product(ravel_pytree(v)[0])), eps**0.5)


def _by_differences(gradient: Function, x: jax.Array, value: jax.Array, inset: Any) -> Function:
    """Central differences, in which no variable moves by more than ε^⅓ of its own size.

    A variable that merely happens to be near 0 shows nothing at such a step. So the step grows
    until it changes the value by more than rounding, or reaches that of the largest variable.
    """
    eps = float(jnp.finfo(x.dtype).eps)
    longest = eps ** (1 / 3) * jnp.maximum(abs(x).max(), 1)
    steps = jnp.maximum(eps ** (1 / 3) * abs(x), eps * longest)

    # One call at a time, since a function without second derivatives often has no batching rule.
    @jax.custom_batching.sequential_vmap
    def product(v: jax.Array) -> jax.Array:
        limit = longest / trees.nonzero(abs(v).max())

        def attempt(carry: Any) -> Any:
            h = jnp.minimum(carry[0], limit)
            centre = inset(x, h * abs(v))
            ends = jnp.stack([inset(centre + sign * h * v, 0 * v) for sign in (1, -1)])
            ahead, behind = jax.lax.map(gradient, ends)
            image = (ahead - behind) / (2 * h)
            faint = h * h * abs(v @ image) <= _GROWTH * eps * abs(value)
            return _GROWTH * h, image, faint & (h < limit)

        start = 1 / trees.nonzero((abs(v) / steps).max()), v, jnp.array(True)
        return jax.lax.while_loop(lambda carry: carry[2], attempt, start)[1]

    return product
