"""Solvers: one loop and one result, with a status that is true."""

from jaxopt_notes.solvers.annealing import anneal
from jaxopt_notes.solvers.constrained.admm import admm
from jaxopt_notes.solvers.constrained.duality import dual_ascent, dual_function, lagrangian
from jaxopt_notes.solvers.constrained.kkt import KKTReport, check_kkt
from jaxopt_notes.solvers.fitting.linear import conjugate_gradient, linear_least_squares
from jaxopt_notes.solvers.fitting.nonlinear import least_squares, maximum_likelihood
from jaxopt_notes.solvers.methods.directions import (
    conjugate_direction,
    inverse_hessian,
    limited_inverse_hessian,
    newton_direction,
)
from jaxopt_notes.solvers.methods.line_search import backtracking, strong_wolfe
from jaxopt_notes.solvers.methods.proximal_gradient import proximal_gradient
from jaxopt_notes.solvers.methods.recipes import (
    bfgs,
    dfp,
    lbfgs,
    newton,
    nonlinear_cg,
    saddle_free_newton,
    steepest_descent,
)
from jaxopt_notes.solvers.methods.trust_region import newton_cg
from jaxopt_notes.solvers.minimize import minimize
from jaxopt_notes.solvers.result import Multipliers, Result
from jaxopt_notes.solvers.roots import find_root

__all__ = [
    "KKTReport",
    "Multipliers",
    "Result",
    "admm",
    "anneal",
    "backtracking",
    "bfgs",
    "check_kkt",
    "conjugate_direction",
    "conjugate_gradient",
    "dfp",
    "dual_ascent",
    "dual_function",
    "find_root",
    "inverse_hessian",
    "lagrangian",
    "lbfgs",
    "least_squares",
    "limited_inverse_hessian",
    "linear_least_squares",
    "maximum_likelihood",
    "minimize",
    "newton",
    "newton_cg",
    "newton_direction",
    "nonlinear_cg",
    "proximal_gradient",
    "saddle_free_newton",
    "steepest_descent",
    "strong_wolfe",
]
