"""Curvature: the Hessian as an operator, its spectrum, and the critical points that it explains."""

from jaxopt_notes.curvature.classification import classify
from jaxopt_notes.curvature.convexity import Convexity, check_convexity
from jaxopt_notes.curvature.critical import Kind, Point
from jaxopt_notes.curvature.escape import escape
from jaxopt_notes.curvature.estimates import Estimate
from jaxopt_notes.curvature.inverse import InverseProduct
from jaxopt_notes.curvature.operators import Curvature, gauss_newton, hessian
from jaxopt_notes.curvature.search import Search, find_critical_point
from jaxopt_notes.curvature.spectra import Density, Eigenpairs
from jaxopt_notes.curvature.stability import Stability, stability
from jaxopt_notes.curvature.taylor import Taylor, taylor

__all__ = [
    "Convexity",
    "Curvature",
    "Density",
    "Eigenpairs",
    "Estimate",
    "InverseProduct",
    "Kind",
    "Point",
    "Search",
    "Stability",
    "Taylor",
    "check_convexity",
    "classify",
    "escape",
    "find_critical_point",
    "gauss_newton",
    "hessian",
    "stability",
    "taylor",
]
