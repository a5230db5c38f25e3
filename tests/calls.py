"""One call of each entry point, as a function of a vector whose length is a multiple of 4."""

import jax
import jax.numpy as jnp
import optax

import jaxopt_notes as jn


def chained(x):
    """Convex, with neighbours coupled, and a matrix product inside."""
    rows = x.reshape(-1, 4)
    return jnp.sum(jnp.sqrt(1 + (x - 1) ** 2) + x * x) + jnp.sum(
        (rows @ jnp.eye(4, k=1) - rows) ** 2
    )


def residuals(x):
    return jnp.append(x - 1, jnp.diff(x) * x[1:])


def gradient(x):
    return jax.grad(chained)(x)


def total(x):
    return x.mean() - 0.1


def likelihood(x):
    return -chained(x)


def laplacian(x):
    return 3 * x - jnp.roll(x, 1) - jnp.roll(x, -1)


def model(x, batch):
    return jnp.tanh(x.reshape(-1, 4) @ batch[0].T).sum(0)


def squares(outputs, batch):
    return jn.losses.mse(outputs, batch[1])


DATA = jnp.eye(8, 4), jnp.ones(8)
L1 = jn.regularizers.l1(0.1)


def minimizing(method=None, **options):
    return lambda x: jn.minimize(chained, x, method, **options)


def matrix(x):
    return x.reshape(-1, 4)


MATRIX_FREE = {
    "minimize": minimizing(),
    "minimize, nonlinear_cg": minimizing(jn.nonlinear_cg()),
    "minimize, newton_cg": minimizing(jn.newton_cg()),
    "minimize, bounds": minimizing(bounds=(0, 0.2)),
    "minimize, equalities": minimizing(equalities=total),
    "minimize, penalty": minimizing(penalty=L1),
    "minimize, projection": minimizing(projection=optax.projections.projection_l2_ball),
    "find_root": lambda x: jn.find_root(gradient, x),
    "dual_ascent": lambda x: jn.dual_ascent(chained, x, inequalities=total),
    "admm": lambda x: jn.admm(chained, x, penalty=L1, operator=jnp.diff),
    "conjugate_gradient": lambda x: jn.conjugate_gradient(laplacian, x),
    "linear_least_squares": lambda x: jn.linear_least_squares(matrix(x), x[::4]),
    "hessian @": lambda x: jn.hessian(chained, x) @ x,
    "gauss_newton @": lambda x: jn.gauss_newton(model, x, DATA, loss=squares) @ x,
    "eigenpairs": lambda x: jn.hessian(chained, x).eigenpairs(k=2),
    "density": lambda x: jn.hessian(chained, x).density(),
    "trace": lambda x: jn.hessian(chained, x).trace(),
    "diagonal": lambda x: jn.hessian(chained, x).diagonal(),
    "classify": lambda x: jn.classify(chained, x),
    "escape": lambda x: jn.escape(likelihood, x),
    "taylor": lambda x: jn.taylor(chained, x)(2 * x),
}

# Their work grows faster than the number of parameters.
SMALL = {
    "minimize, newton": minimizing(jn.newton()),
    "minimize, saddle_free_newton": minimizing(jn.saddle_free_newton()),
    "minimize, bfgs": minimizing(jn.bfgs()),
    "least_squares": lambda x: jn.least_squares(residuals, x),
    "maximum_likelihood": lambda x: jn.maximum_likelihood(likelihood, x),
    "check_kkt": lambda x: jn.check_kkt(chained, x, equalities=total),
    "anneal": lambda x: jn.anneal(chained, x, bounds=(-2, 2)),
    "dense": lambda x: jn.hessian(chained, x).dense(),
    "find_critical_point": lambda x: jn.find_critical_point(chained, x, index=0),
    "check_convexity": lambda x: jn.check_convexity(chained, x - 1, x + 1),
}

CALLS = MATRIX_FREE | SMALL
