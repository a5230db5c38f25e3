"""Methods for ``minimize``: each is a direction followed by a line search.

They are transformations, so they can also be stepped by hand with optax's extra arguments:

>>> f = lambda x: jnp.sum((x - 3) ** 2)
>>> method, x = jn.newton(), jnp.zeros(2)
>>> value, grad = jax.value_and_grad(f)(x)
>>> updates, state = method.update(grad, method.init(x), x, value=value, grad=grad, value_fn=f)
>>> print((x + updates).round(5))
[3. 3.]
"""

from jaxopt_notes.solvers import directions
from jaxopt_notes.solvers.line_search import strong_wolfe
from jaxopt_notes.transforms import Transformation, chain, identity
from jaxopt_notes.transforms.value import Link


def _method(direction: Link, line_search: Link | None, default: Link) -> Transformation:
    return chain(direction=direction, line_search=default if line_search is None else line_search)


def steepest_descent(line_search: Link | None = None) -> Transformation:
    """Follow the gradient. It is slow unless the curvature is alike in all directions.

    >>> print(jn.minimize(jnp.cosh, 2.0, jn.steepest_descent()).value)
    1.0
    """
    return _method(identity(), line_search, strong_wolfe(scaled=False))


def newton(line_search: Link | None = None) -> Transformation:
    """Step by −H⁻¹g with the dense Hessian, made positive definite where it is not.

    >>> print(jn.minimize(jnp.cosh, 2.0, jn.newton()).value)
    1.0
    """
    return _method(directions.newton_direction(), line_search, strong_wolfe())


def saddle_free_newton(line_search: Link | None = None) -> Transformation:
    """Step by −|H|⁻¹g, which leaves a saddle as fast as Newton's method would approach it.

    >>> print(jn.minimize(jnp.cos, 0.1, jn.saddle_free_newton()).value)
    -1.0
    """
    return _method(directions.newton_direction(saddle_free=True), line_search, strong_wolfe())


def bfgs(line_search: Link | None = None) -> Transformation:
    """The quasi-Newton method of Broyden, Fletcher, Goldfarb and Shanno, with a dense matrix.

    It steps by −H·g, with the estimate H of ``inverse_hessian``.

    >>> print(jn.minimize(jnp.cosh, 2.0, jn.bfgs()).value)
    1.0
    """
    return _method(directions.inverse_hessian(), line_search, strong_wolfe())


def dfp(line_search: Link | None = None) -> Transformation:
    """The quasi-Newton method of Davidon, Fletcher and Powell. It needs a closer line search.

    It steps by −H·g, with the estimate H of ``inverse_hessian``.

    >>> print(jn.minimize(jnp.cosh, 2.0, jn.dfp()).value)
    1.0
    """
    return _method(directions.inverse_hessian(dfp=True), line_search, strong_wolfe(flatness=0.1))


def lbfgs(*, memory_size: int = 10, line_search: Link | None = None) -> Transformation:
    """BFGS from the last few steps, in memory that is linear in the number of parameters.

    It steps by −H·g, with the estimate H of ``limited_inverse_hessian``.

    >>> print(jn.minimize(jnp.cosh, 2.0, jn.lbfgs(memory_size=5)).value)
    1.0
    """
    return _method(directions.limited_inverse_hessian(memory_size), line_search, strong_wolfe())


def nonlinear_cg(formula: str = "hager_zhang", line_search: Link | None = None) -> Transformation:
    """Conjugate gradients, by "fletcher_reeves", "polak_ribiere" or "hager_zhang".

    It steps along d ← −g + β·d, with the β of ``conjugate_direction``.

    >>> print(jn.minimize(jnp.cosh, 2.0, jn.nonlinear_cg("polak_ribiere")).value)
    1.0
    """
    default = strong_wolfe(flatness=0.1, scaled=False)
    return _method(directions.conjugate_direction(formula), line_search, default)


_LBFGS = lbfgs()


def or_default(method: Link | None, default: Link = _LBFGS) -> Link:
    """Defaults are built once, since building one takes as long as solving a small problem."""
    return default if method is None else method
