"""The Hessian and the Gauss–Newton matrix as operators on parameter trees."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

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
from jaxopt_notes.curvature import estimates, inverse, spectra
from jaxopt_notes.curvature.estimates import Estimate
from jaxopt_notes.curvature.memory import Method, Needs, Way, are_spare, check_dense_fits, way_of
from jaxopt_notes.linalg.dense import QUICK, matrix_of
from jaxopt_notes.linalg.eigen import SIGNS, Which
from jaxopt_notes.linalg.stochastic import SKETCH

_FEWEST_SKETCHED = 4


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
        max_products: int = spectra.MAX_PRODUCTS,
        max_bytes: float | None = None,
        method: Method = "auto",
        seed: Seed = 0,
    ) -> spectra.Eigenpairs:
        """The k largest, smallest or largest in magnitude eigenvalues, repeated ones included.

        Args:
            which: "largest", "smallest" or "magnitude".
            k: How many. There are never more than there are parameters.
            tolerance: For each residual relative to its eigenvalue, down to the rounding error of
                the whole matrix. The default is the root of the precision: 3.5e-4 in float32.
            max_products: The budget. Lanczos iteration stops as soon as it has converged.
            max_bytes: The memory for its vectors; by default it follows from the device's.
            method: "dense" is exact. "lanczos" stores a basis if there is room, and else is
                "lean": it then holds 3 + 2k vectors, and takes about twice the products.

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
            key=as_key("seed", seed),
            max_products=count("max_products", max_products, minimum=k),
            max_bytes=max_bytes,
            method=method,
        )

    def _way(
        self, method: Method, products: int, vectors: int, seed: Seed, *given: Any
    ) -> tuple[Objective, Way, jax.Array]:
        """The first arguments of an analysis that holds that many vectors."""
        key, needs = as_key("seed", seed), Needs(vectors, vectors + 2)
        return (
            self.objective,
            way_of(self.objective, method, products, needs, None, (key, given)),
            key,
        )

    def density(
        self, steps: int = 64, probes: int = 8, *, method: Method = "auto", seed: Seed = 0
    ) -> spectra.Density:
        """The distribution of all eigenvalues, by stochastic Lanczos quadrature.

        More ``steps`` resolve finer detail, and more ``probes`` lower the noise.

        https://arxiv.org/abs/1901.10159

        >>> print(jn.hessian(lambda x: x @ x, jnp.zeros(2)).density().nodes)
        [2. 2.]
        """
        counts = count("steps", steps), count("probes", probes)
        return spectra.density(*self._way(method, QUICK, 3, seed), *counts)

    def diagonal(self, probes: int = QUICK, *, method: Method = "auto", seed: Seed = 0) -> Estimate:
        """The diagonal as a tree: the mean of z·Hz over random signs z, with standard errors.

        It is exact if there are no more parameters than probes.

        https://doi.org/10.1016/j.apnum.2007.01.003
        """
        probes = count("probes", probes, minimum=2)
        return estimates.diagonal(*self._way(method, probes, 4, seed), probes)

    def trace(
        self, probes: int = QUICK, *, by_leaf: bool = False, method: Method = "auto", seed: Seed = 0
    ) -> Estimate:
        """The trace, from that many products; with ``by_leaf``, a tree of each leaf's part.

        It is the mean of zᵀHz over random signs z. Where a few eigenvalues dominate and there is
        memory to spare, their part is found exactly first (Hutch++).

        https://arxiv.org/abs/2010.09649

        >>> jn.hessian(lambda x: x @ x, jnp.zeros(1000)).trace()
        2000 ± 0, from 128 products
        """
        probes = count("probes", probes, minimum=2)
        _, way, key = self._way(method, probes, 2, seed)
        rank = int(SKETCH * probes)
        has_room = way is Way.IN_PROGRAM and are_spare(self.objective, 4 * rank)
        deflates = has_room and _FEWEST_SKETCHED <= rank <= self.objective.size
        return estimates.trace(self.objective, way, key, probes, bool(by_leaf), deflates)

    def logdet(
        self,
        damping: float = 0.0,
        steps: int = 64,
        probes: int = 8,
        *,
        method: Method = "auto",
        seed: Seed = 0,
    ) -> Estimate:
        """log det(H + damping), as a Laplace approximation needs it. See ``density``.

        The standard error covers the noise of the probes and the error of the quadrature. A matrix
        that is not positive definite is refused, or under ``jit`` gives NaN.

        >>> jn.hessian(lambda x: x @ x, jnp.zeros(1000)).logdet(damping=1).value.round(1)
        Array(1098.6, dtype=float32)
        """
        damping = checks.finite("damping", damping)
        steps, probes = count("steps", steps), count("probes", probes, minimum=2)
        given = self._way(method, steps * probes, 3, seed, damping)
        found, smallest = estimates.logdet(*given, damping, steps, probes)
        if not trees.is_traced(smallest) and smallest + damping <= 0:
            raise ValueError(
                f"H + damping has no log-determinant, since H has an eigenvalue at or below "
                f"{smallest:.4g}; raise the damping, or use gauss_newton"
            )
        return found

    def solve(
        self,
        tree: Tree,
        damping: float = 0.0,
        *,
        tolerance: float | None = None,
        max_products: int = spectra.MAX_PRODUCTS,
        method: Method = "auto",
    ) -> inverse.InverseProduct:
        """(H + damping)⁻¹·tree, as influence functions need it. H may be indefinite.

        Args:
            tree: The right-hand side, like the parameters.
            tolerance: Of the relative residual, down to the rounding error of the products. The
                default is two thirds of the digits: 2.4e-5 in float32.

        >>> print(jn.hessian(lambda x: x[0] ** 2 - 3 * x[1] ** 2, [0, 0]).solve([3, 5], 1).params)
        [ 1. -1.]
        """
        tree = inputs.with_arrays(tree, "the vector", inputs.as_array)
        tolerance = self.objective.eps ** (2 / 3) if tolerance is None else tolerance
        numbers = checks.finite("damping", damping), checks.non_negative("tolerance", tolerance)
        limits = count("max_products", max_products), self.objective.noise
        return inverse.solve(
            *self._way(method, QUICK, 8, 0, tree, numbers), tree, *numbers, *limits
        )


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

    https://doi.org/10.1162/neco.1994.6.1.147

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

    Args:
        loss: A function of the outputs.

    https://doi.org/10.1162/08997660260028683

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
