"""Settings shared by the tests and by the examples in docstrings."""

import gc
import os
import re

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import optax
import pytest
from hypothesis import HealthCheck, settings

import jaxopt_notes as jn

jax.config.update("jax_num_cpu_devices", 4)
matplotlib.use("Agg")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


# What stays quick: the example of every public name, the algebra, and one file of most other parts.
SLOW = re.compile(
    r"tests/(test_(inputs|examples|accelerators|regularizers|tracing|plots)"
    r"|(transforms|losses)/test_(contract|laws)|optimizers/test_(matrix_methods|auto|through_fit)"
    r"|solvers/test_(?!roots)|curvature/|training/test_(?!fit|bounds))"
)


def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW.match(item.nodeid):
            item.add_marker("slow")


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile with XLA's defaults")


def pytest_configure(config):
    if not config.getoption("optimized"):
        compile_quickly()


def compile_quickly():
    """Compiling takes most of the time. A subprocess that must round alike calls this too."""
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):  # later versions have no such flag
        os.environ["XLA_FLAGS"] = (
            f"{os.getenv('XLA_FLAGS', '')} --xla_cpu_use_fusion_emitters=false"
        )


@pytest.fixture(autouse=True)
def _names_in_docstrings(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, jn=jn)


@pytest.fixture(autouse=True, scope="module")
def _independent_modules():
    """JAX remembers a captured NumPy array in the precision that was on when it was traced."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    with jax.enable_x64(request.param == np.float64):
        yield request.param
