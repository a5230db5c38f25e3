"""Every function that takes a loss, made to report one number about a function of one variable.

Each takes ``(f, start, data, batch_size, **options)``, and reports the ``minimum``, or the
``value`` or the ``curvature`` at the start.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_notes as jn


def first(tree):
    return float(np.ravel(jax.tree.leaves(tree)[0])[0])


def like(f, fn):
    """``fn`` of what ``f`` returns, taking the same keywords."""

    def composed(*args, **keywords):
        return fn(f(*args, **keywords))

    composed.__wrapped__ = f
    return composed


def slack(params, *_):
    return jax.tree.leaves(params)[0].sum() - 100


def fit(f, start, data, size, **options):
    run = jn.fit(f, start, jn.sgd(0.04), data, 400, size, accumulate=100, **options)
    assert run.success
    return first(run.params)


def validation(f, start, data, size, **options):
    return jn.fit(f, start, jn.sgd(0.0), data, 1, size, validation=data, **options).validation_loss


def metric(f, start, data, size, **options):
    return jn.fit(f, start, jn.sgd(0.0), data, 1, size, metrics={"f": f}, **options).metrics["f"]


def eigenvalues(f, start, data, size, **options):
    run = jn.fit(f, start, jn.sgd(0.0), data, 1, size, eigenvalues=True, **options)
    return run.history.largest_eigenvalue[0]


def sweep(f, start, data, size, **options):
    def train(rate):
        return jn.fit(f, start, jn.sgd(rate), data, 400, size, accumulate=100, **options)

    return first(jn.sweep(train, rate=[0.04]).best_run.params)


def solving(solver, change=lambda value: value, **settings):
    def solve(f, start, data, size, **options):
        found = solver(like(f, change), start, data=data, batch_size=size, **settings, **options)
        assert found.success
        return first(found.params)

    return solve


def gauss_newton(f, start, data, size, **options):
    """With the square root as its model, the matrix is f′² / 2f, and f is known."""
    root = like(f, jnp.sqrt)
    matrix = jn.gauss_newton(root, start, data, None, loss=lambda y, *_: y * y, **options).dense()
    return matrix[0, 0]


def check_kkt(f, start, data, size, **options):
    return jn.check_kkt(f, start, data=data, batch_size=size, **options).curvature


def check_convexity(f, start, data, size, **options):
    return jn.check_convexity(f, start, start, data, size, samples=1, **options).smoothness


def escape(f, start, *rest, **options):
    """A convex function has no way down."""
    assert first(jn.escape(f, start, *rest, **options)) == first(start)
    return jn.taylor(f, start, *rest, **options).value


ENTRY_POINTS = {
    "fit": ("minimum", fit),
    "validation": ("value", validation),
    "metric": ("value", metric),
    "eigenvalues": ("curvature", eigenvalues),
    "sweep": ("minimum", sweep),
    "evaluate": ("value", lambda *given, **options: jn.evaluate(*given, **options).value),
    "minimize": ("minimum", solving(jn.minimize)),
    "constrained": ("minimum", solving(jn.minimize, inequalities=slack)),
    "least_squares": ("minimum", solving(jn.least_squares, jnp.sqrt)),
    "maximum_likelihood": ("minimum", solving(jn.maximum_likelihood, jnp.negative)),
    "admm": ("minimum", solving(jn.admm, penalty=jn.regularizers.l1(1e-6))),
    "dual_ascent": ("minimum", solving(jn.dual_ascent, inequalities=slack)),
    "anneal": ("minimum", solving(jn.anneal, bounds=(-1, 3), steps=100, chains=2)),
    "find_critical_point": ("minimum", solving(jn.find_critical_point, index=0)),
    "check_kkt": ("curvature", check_kkt),
    "hessian": ("curvature", lambda *given, **options: jn.hessian(*given, **options).dense()[0, 0]),
    "gauss_newton": ("gauss_newton", gauss_newton),
    "classify": ("curvature", lambda *given, **options: jn.classify(*given, **options).largest),
    "taylor": ("value", lambda *given, **options: jn.taylor(*given, **options).value),
    "escape": ("value", escape),
    "check_convexity": ("curvature", check_convexity),
}
