import inspect

import numpy as np
import optax
import pytest

import jaxopt_notes as jn
from tests.helpers import hard_gradients, trajectory

NAMES = [
    *["sgd", "adagrad", "adadelta", "rmsprop", "adam", "adamw", "adamax", "nadam", "amsgrad"],
    *["radam", "adabelief", "yogi", "lion"],
]
MOMENTS = {"b1": 0.7, "b2": 0.95, "eps": 1e-4}
SCHEDULE = optax.warmup_cosine_decay_schedule(0.0, 0.05, 20, 250)
CASES = [
    *[(name, {}) for name in NAMES],
    *[(name, MOMENTS) for name in NAMES[4:-1]],
    ("sgd", {"momentum": 0.9}),
    ("sgd", {"momentum": 0.8, "nesterov": True}),
    ("adagrad", {"initial_accumulator_value": 0.0, "eps": 0.0}),
    ("adadelta", {"rho": 0.8, "eps": 1e-3, "weight_decay": 0.1}),
    ("rmsprop", {"centered": True, "momentum": 0.9}),
    ("rmsprop", {"centered": True, "bias_correction": True, "eps": 1.0}),
    ("rmsprop", {"eps_in_sqrt": False, "initial_scale": 1.0, "bias_correction": True}),
    ("rmsprop", {"momentum": 0.5, "nesterov": True}),
    ("adam", {"eps_root": 1e-6, "nesterov": True}),
    ("adamw", {"weight_decay": 0.3, "nesterov": True}),
    ("adamw", {"weight_decay": lambda t: 0.5 * (t < 100), "mask": True}),
    ("amsgrad", {"bias_correction_mu": False, "bias_correction_nu": False}),
    ("radam", {"threshold": 9.0, "nesterov": True, "b2": 0.9}),
    ("adabelief", {"eps_root": 1e-5, "weight_decay": 0.1, "nesterov": True}),
    ("lion", {"b1": 0.8, "b2": 0.9, "weight_decay": 0.5}),
]


def assert_same_path(ours, theirs, gradients):
    paths = [trajectory(optimizer, gradients) for optimizer in (ours, theirs)]
    assert np.isfinite(paths[0]).all()
    np.testing.assert_allclose(*paths, rtol=0, atol=1e-10)


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_follows_optax(name, settings, float64):
    pair = [getattr(library, name)(0.01, **settings) for library in (jn, optax)]
    assert_same_path(*pair, hard_gradients())


@pytest.mark.parametrize(("name", "settings"), [("adamw", {}), ("rmsprop", {"momentum": 0.9})])
def test_follows_optax_with_a_schedule(name, settings, float64):
    pair = [getattr(library, name)(SCHEDULE, **settings) for library in (jn, optax)]
    assert_same_path(*pair, hard_gradients())


# optax's Adadelta squares a complex gradient where it should take the modulus.
@pytest.mark.parametrize("name", [name for name in NAMES if name != "adadelta"])
def test_follows_optax_on_complex_gradients(name, float64):
    gradients = hard_gradients() + 1j * hard_gradients(seed=1)
    theirs = getattr(optax, name)(0.01)
    params = np.linspace(-1, 2, 6) + 0j
    state = theirs.init(params)
    for gradient in gradients[:20]:  # not in a scan: optax's state can change its dtype
        updates, state = theirs.update(gradient, state, params)
        params = optax.apply_updates(params, updates)
    ours = trajectory(getattr(jn, name)(0.01), gradients[:20])[-1]
    np.testing.assert_allclose(ours, params, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("name", "args"),
    [("clip", (0.5,)), ("clip_by_global_norm", (30.0,)), ("add_noise", (0.3, 0.55, 7))],
)
def test_pieces_follow_optax(name, args, float64):
    pair = [getattr(library, name)(*args) for library in (jn, optax)]
    paths = [trajectory(piece, hard_gradients()) for piece in pair]
    # optax computes the noise's variance in float32.
    np.testing.assert_allclose(*paths, rtol=0, atol=1e-6 if name == "add_noise" else 1e-10)


def arguments(library, name):
    parameters = inspect.signature(getattr(library, name)).parameters.values()
    return [(p.name, p.default, p.kind) for p in parameters]


@pytest.mark.parametrize("name", NAMES)
def test_takes_optax_arguments_and_defaults(name):
    assert arguments(jn, name) == arguments(optax, name)


@pytest.mark.parametrize(
    "name", ["muon", "sophia", "schedule_free", "schedule_free_sgd", "schedule_free_adamw"]
)
def test_takes_the_arguments_and_defaults_of_optax_contrib(name):
    theirs = arguments(optax.contrib, name)
    # The default estimator of Sophia is an object of optax's; ours is None, and gives its numbers.
    theirs = [(n, None if n == "hessian_diagonal_fn" else d, kind) for n, d, kind in theirs]
    assert arguments(jn, name) == theirs
