"""The Hessian and the Gauss–Newton matrix as operators on parameter trees."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxopt_notes._core import checks, inputs, trees
from jaxopt_notes._core.checks import MAX_BYTES, Seed, as_key, count
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes._objective import calling
from jaxopt_notes._objective.batches import rows_in
from jaxopt_notes._objective.calling import Loss
from jaxopt_notes._objective.derivatives import linearized
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes.curvature import spectra
from jaxopt_notes.linalg.dense import QUICK, is_dense, matrix_of
from jaxopt_notes.linalg.eigen import SIGNS, Which

Method = Literal["auto", "dense", "lanczos"]


def check_dense_fits(objective: Objective, max_bytes: float) -> None:
    advice = "eigenpairs(), density(), diagonal() and @ need none; only= chooses fewer leaves"
    checks.matrix_fits(objective.size, objective.size, objective.dtype, advice, max_bytes)


def takes_dense_path(objective: Objective, method: Method, limit: int, max_bytes: float) -> bool:
    checks.one_of("method", method, ("auto", "dense", "lanczos"))
    dense = method == "dense" or (method == "auto" and is_dense(objective.size, limit))
    if dense:
        check_dense_fits(objective, max_bytes)
    return dense


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Curvature:
    """A symmetric matrix over the parameters, known through its products. Nothing is stored.

    Made by ``hessian`` and ``gauss_newton``. Trees that it returns have ``None`` for the leaves
    that are not analysed.

    >>> print(jn.hessian(lambda x: x[0] ** 2 - 3 * x[1] ** 2, [0, 0]) @ [1, 1])
    [ 2. -6.]
    """

    objective: Objective

    @property
    def shape(self) -> tuple[int, int]:
        return self.objective.size, self.objective.size

    def __repr__(self) -> str:
        return f"<curvature operator, {self.objective.size:,} parameters, {self.objective.dtype}>"

    def __matmul__(self, vector: Tree) -> Tree:
        """The product with a tree like the parameters."""
        return _times_tree(
            self.objective, inputs.with_arrays(vector, "the vector", inputs.as_array)
        )

    def dense(self, *, max_bytes: float = MAX_BYTES) -> jax.Array:
        """The matrix, in the order of ``ravel_pytree``. One above ``max_bytes`` is refused."""
        check_dense_fits(self.objective, max_bytes)
        return _dense(self.objective)

    def as_linear_operator(self) -> Any:
        """A SciPy ``LinearOperator`` on flat NumPy vectors."""
        from scipy.sparse.linalg import LinearOperator  # here, to keep importing the package quick

        def matvec(vector: np.ndarray) -> np.ndarray:
            if np.iscomplexobj(vector):
                return matvec(vector.real) + 1j * matvec(vector.imag)
            return np.array(
                _times_vector(self.objective, vector.ravel().astype(self.objective.dtype))
            )

        return LinearOperator(self.shape, matvec, rmatvec=matvec, dtype=self.objective.dtype)

    def eigenpairs(
        self,
        k: int = 5,
        which: Which = "largest",
        *,
        tolerance: float | None = None,
        max_products: int = 3000,
        max_bytes: float = MAX_BYTES,
        method: Method = "auto",
        seed: Seed = 0,
    ) -> spectra.Eigenpairs:
        """The k largest, smallest or largest in magnitude eigenvalues, repeated ones included.

        Args:
            k: How many. There are never more than there are parameters.
            tolerance: For each residual relative to its eigenvalue, down to the rounding error of
                the whole matrix. The default is the root of the precision: 3.5e-4 in float32.
            max_products: The budget. Lanczos iteration stops as soon as it has converged.
            max_bytes: The memory for its basis, which it restarts to stay within.

        >>> H = jn.hessian(lambda x: jnp.sum(jnp.array([1.0, -4.0, 2.0]) * x**2), jnp.zeros(3))
        >>> print(H.eigenpairs(2, "magnitude").values)
        [-8.  4.]
        """
        checks.one_of("which", which, SIGNS)
        k = min(count("k", k), self.objective.size)
        return spectra.eigenpairs(
            self.objective,
            k,
            which,
            None if tolerance is None else checks.non_negative("tolerance", tolerance),
            count("max_products", max_products, minimum=k),
            int(max_bytes),
            takes_dense_path(self.objective, method, max(QUICK, 6 * k), max_bytes),
            as_key("seed", seed),
        )

    def density(
        self, steps: int = 64, probes: int = 8, *, method: Method = "auto", seed: Seed = 0
    ) -> spectra.Density:
        """The distribution of all eigenvalues, by stochastic Lanczos quadrature.

        More ``steps`` resolve finer detail, and more ``probes`` lower the noise.

        >>> print(jn.hessian(lambda x: x @ x, jnp.zeros(2)).density().nodes)
        [2. 2.]
        """
        dense = takes_dense_path(self.objective, method, QUICK, MAX_BYTES)
        counts = count("steps", steps), count("probes", probes)
        return spectra.density(self.objective, *counts, dense, as_key("seed", seed))

    def diagonal(self, probes: int = QUICK, *, seed: Seed = 0) -> spectra.Estimate:
        """The diagonal as a tree: the mean of z·Hz over random signs z, with standard errors.

        It is exact if there are no more parameters than probes.
        """
        return self._probed(probes, seed)[0]

    def trace(self, probes: int = QUICK, *, seed: Seed = 0) -> spectra.Estimate:
        """The trace: the mean of zᵀHz over random signs z (Hutchinson, 1989). See ``diagonal``.

        >>> jn.hessian(lambda x: x @ x, jnp.zeros(1000)).trace()
        2000 ± 0, from 128 products
        """
        return self._probed(probes, seed)[1]

    def _probed(self, probes: int, seed: Seed) -> tuple[spectra.Estimate, spectra.Estimate]:
        probes = count("probes", probes, minimum=2)
        dense = takes_dense_path(self.objective, "auto", probes, MAX_BYTES)
        return spectra.diagonal_and_trace(self.objective, probes, dense, as_key("seed", seed))


@analysis
def _times_vector(objective: Objective, vector: Any) -> jax.Array:
    return objective.at(objective.point).product(vector)


@analysis
def _times_tree(objective: Objective, tree: Tree) -> Tree:
    return objective.tree(_times_vector(objective, objective.flat(tree)))


@analysis
def _dense(objective: Objective) -> jax.Array:
    return matrix_of(objective.at(objective.point).product, objective.point)


def hessian(
    loss: Loss,
    params: Tree,
    data: Tree = None,
    batch_size: int | None = None,
    *,
    args: Any = (),
    only: Selection = None,
    mesh: Mesh | None = None,
) -> Curvature:
    """The second derivatives of ``loss(params)``, or of the mean of ``loss(params, batch)``.

    Args:
        data: Arrays with one leading axis, or a stream, of which one pass is kept on disk.
        args: Further arguments of the loss, after the batch.
        batch_size: Rows at a time, which sets the memory. The default is all, which is fastest.
        only: The leaves to analyse: a path pattern, a list of them, a tree of booleans or a
            function giving one. The others are held fixed.
        mesh: Devices over which each batch is split. Sharded parameters stay so.

    A model is analysed as in evaluation: without dropout, and with its state held fixed. The
    loss is traced now, so later changes to what it captures do not reach the operator.

    >>> print(jn.hessian(lambda w: (1 - w[0] * w[1]) ** 2, [0, 0]).dense() + 0)
    [[ 0. -2.]
     [-2.  0.]]
    """
    return Curvature(
        Objective.of(loss, params, data, batch_size, args=args, only=only, mesh=mesh).on_device()
    )


def gauss_newton(
    model: Callable[..., Tree],
    params: Tree,
    data: Tree = None,
    batch_size: int | None = None,
    *,
    loss: Loss | None = None,
    args: Any = (),
    only: Selection = None,
    mesh: Mesh | None = None,
) -> Curvature:
    """Jᵀ·H·J, with J the Jacobian of ``model`` and H the Hessian of ``loss`` in the outputs.

    The functions are ``model(params, batch, *args)`` and ``loss(outputs, batch)``, without the
    batch where there is no data. By default the outputs are residuals and the loss is half their
    sum of squares, for each row. The matrix has no negative eigenvalues if the loss is convex.

    >>> print(jn.gauss_newton(lambda w: 1 - w[0] * w[1], [1, 2]).dense())
    [[4. 2.]
     [2. 1.]]
    """
    outer = calling.checked_function(loss or _half_squares)
    linear = functools.partial(
        _through_linear_model, calling.checked_function(model), outer, data is not None
    )
    return hessian(linear, params, data, batch_size, args=args, only=only, mesh=mesh)


def _half_squares(residuals: Tree, batch: Tree = None) -> jax.Array:
    return trees.dot(residuals, residuals) / (2.0 * rows_in(batch))


def _through_linear_model(model: Loss, loss: Loss, has_data: bool, params: Tree, *rest: Any) -> Any:
    """The loss with the model replaced by its tangent. Its Hessian is the Gauss–Newton matrix."""
    moving = trees.float_arrays(params)
    anchor = jax.lax.stop_gradient(moving)
    outputs, push = linearized(
        lambda x: calling.evaluate(model, trees.merge(x, params), *rest), anchor
    )
    change = push(each(jnp.subtract, moving, anchor))
    return loss(each(jnp.add, outputs, change), *rest[:has_data])
