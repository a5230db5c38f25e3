"""A small network whose hidden units can be split over devices."""

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxopt_notes as jn
from tests.curvature.network import DATA, loss, start

START = jax.tree.map(np.float32, start(hidden=16))
VALIDATION = DATA[0][:7], DATA[1][:7]


def split_over(mesh, axis):
    specs = {"w1": (None, axis), "b1": (axis,), "w2": (axis,), "b2": ()}
    return jax.device_put(
        START, {k: NamedSharding(mesh, PartitionSpec(*s)) for k, s in specs.items()}
    )


def train(params, epochs, **options):
    """The last batch has 5 rows and the validation data 7, which no mesh here divides."""
    return jn.fit(loss, params, jn.adam(0.02), DATA, epochs, 16, validation=VALIDATION, **options)


def largest(params, mesh=None):
    return np.asarray(jn.hessian(loss, params, DATA, mesh=mesh).eigenpairs(2).values)
