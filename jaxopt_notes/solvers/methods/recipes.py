"""Methods for ``minimize``: each is a direction followed by a line search.

They are transformations, so they can also be stepped by hand with optax's extra arguments:

>>> f = lambda x: jnp.sum((x - 3) ** 2)
>>> method, x = jn.newton(), jnp.zeros(2)
>>> value, grad = jax.value_and_grad(f)(x)
>>> updates, state = method.update(grad, method.init(x), x, value=value, grad=grad, value_fn=f)
>>> print((x + updates).round(5))
[3. 3.]
"""

from typing import Any

from jaxopt_notes import transforms
from jaxopt_notes.solvers.methods import directions
from jaxopt_notes.solvers.methods.line_search import strong_wolfe
from jaxopt_notes.transforms import Transformation, chain, identity
from jaxopt_notes.transforms.rules import Role
from jaxopt_notes.transforms.value import Link, rule_of

_WOLFE = strong_wolfe()


def _method(direction: Link, linesearch: Link | None, default: Link) -> Transformation:
    return chain(direction=direction, linesearch=default if linesearch is None else linesearch)


def steepest_descent(linesearch: Link | None = None) -> Transformation:
    """Follow the gradient. It is slow unless the curvature is alike in all directions.

    >>> print(jn.minimize(jnp.cosh, 2.0, jn.steepest_descent()).value)
    1.0
    """
    return _method(identity(), linesearch, strong_wolfe(scaled=False))


def newton(linesearch: Link | None = None) -> Transformation:
    """Step by −H⁻¹g with the dense Hessian, made positive definite where it is not.

    Nocedal and Wright, chapter 3: https://doi.org/10.1007/978-0-387-40065-5

    >>> print(jn.minimize(jnp.cosh, 2.0, jn.newton()).value)
    1.0
    """
    return _method(directions.newton_direction(), linesearch, _WOLFE)


def saddle_free_newton(linesearch: Link | None = None) -> Transformation:
    """Step by −|H|⁻¹g, which leaves a saddle as fast as Newton's method would approach it.

    https://arxiv.org/abs/1406.2572

    >>> print(jn.minimize(jnp.cos, 0.1, jn.saddle_free_newton()).value)
    -1.0
    """
    return _method(directions.newton_direction(saddle_free=True), linesearch, _WOLFE)


def bfgs(linesearch: Link | None = None) -> Transformation:
    """The quasi-Newton method of Broyden, Fletcher, Goldfarb and Shanno, with a dense matrix.

    It steps by −H·g, with the estimate H of ``inverse_hessian``.

    Nocedal and Wright, chapter 6: https://doi.org/10.1007/978-0-387-40065-5

    >>> print(jn.minimize(jnp.cosh, 2.0, jn.bfgs()).value)
    1.0
    """
    return _method(directions.inverse_hessian(), linesearch, _WOLFE)


def dfp(linesearch: Link | None = None) -> Transformation:
    """The quasi-Newton method of Davidon, Fletcher and Powell. It needs a closer line search.

    It steps by −H·g, with the estimate H of ``inverse_hessian``.

    Nocedal and Wright, chapter 6: https://doi.org/10.1007/978-0-387-40065-5

    >>> print(jn.minimize(jnp.cosh, 2.0, jn.dfp()).value)
    1.0
    """
    return _method(directions.inverse_hessian(dfp=True), linesearch, strong_wolfe(flatness=0.1))


def lbfgs(
    learning_rate: Any = None,
    memory_size: int = 10,
    scale_init_precond: bool = True,
    linesearch: Link | None = _WOLFE,
) -> Transformation:
    """BFGS from the last few steps, in memory that is linear in the number of parameters.

    It steps by −H·g, with the estimate H of ``limited_inverse_hessian``. The arguments are optax's,
    but the default line search is ``strong_wolfe``. With one of optax's or with ``None``, so are
    the numbers, for as long as the steps meet positive curvature.

    Args:
        learning_rate: A factor for the direction.
        memory_size: How many steps it remembers.
        scale_init_precond: Whether H starts from the latest curvature, or from the identity.

    https://doi.org/10.1007/BF01582063

    >>> print(jn.minimize(jnp.cosh, 2.0, jn.lbfgs(memory_size=5)).value)
    1.0
    """
    rate = 1.0 if learning_rate is None else learning_rate
    ours = linesearch is not None and Role.SEARCH in rule_of(linesearch).role
    start = "identity" if not scale_init_precond else "scale_free" if ours else "capped"
    links = {"direction": directions.limited_inverse_hessian(memory_size, start)}
    if not ours:
        links["learning_rate"] = transforms.learning_rate(rate)
    elif learning_rate is not None:
        links["scale"] = transforms.scale(rate)
    return chain(**links, **({} if linesearch is None else {"linesearch": linesearch}))


def nonlinear_cg(formula: str = "hager_zhang", linesearch: Link | None = None) -> Transformation:
    """Conjugate gradients, by "fletcher_reeves", "polak_ribiere" or "hager_zhang".

    It steps along d ← −g + β·d, with the β of ``conjugate_direction``.

    https://doi.org/10.1137/030601880

    >>> print(jn.minimize(jnp.cosh, 2.0, jn.nonlinear_cg("polak_ribiere")).value)
    1.0
    """
    default = strong_wolfe(flatness=0.1, scaled=False)
    return _method(directions.conjugate_direction(formula), linesearch, default)


LBFGS = lbfgs()
"""The usual default. Building a method takes as long as solving a small problem."""
