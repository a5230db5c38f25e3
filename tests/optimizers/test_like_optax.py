import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_notes as jn
from tests.helpers import hard_gradients, random_tree, train, trajectory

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


def of_optax(name):
    return getattr(optax, name, None) or getattr(optax.contrib, name)


LATER = {
    "adafactor": [
        {"min_dim_size_to_factor": 3},
        {"momentum": 0.9, "dtype_momentum": "float64", "weight_decay_rate": 0.01},
        {"factored": False, "multiply_by_parameter_scale": False, "clipping_threshold": None},
    ],
    "adan": [{}, {"b1": 0.7, "b2": 0.8, "b3": 0.9, "weight_decay": 0.1}],
    "ademamix": [{}, {"b3": 0.99, "alpha": 2.0, "weight_decay": 0.1}],
    "adopt": [{}, {"nesterov": True, "use_clipping": False, "b2": 0.9}],
    "galore": [{"rank": 2, "update_proj_gap": 7, "scale": 0.5, "weight_decay": 0.1}],
    "lamb": [{}, {"weight_decay": 0.1, "eps_root": 1e-4}],
    "lars": [{}, {"weight_decay": 0.1, "trust_coefficient": 0.5, "nesterov": True, "eps": 0.1}],
    "nadamw": [{}, {"weight_decay": 0.3}],
    "novograd": [{}, {"weight_decay": 0.1, "b2": 0.9}],
    "prodigy": [{"estim_lr0": 0.1}, {"weight_decay": 0.1, "safeguard_warmup": True, "beta3": 0.9}],
}
SHAPES = [(5, 4), (3, 6), (2, 4, 3), (4,), ()]


def random_run(steps=30):
    """A start, and gradients that lean one way."""
    params, grads = (random_tree(SHAPES, i, n, "float64") for i, n in enumerate([None, steps]))
    return params, jax.tree.map(lambda g: g + 1, grads)


@pytest.mark.parametrize(("name", "settings"), [(k, x) for k, xs in LATER.items() for x in xs])
def test_later_recipes_follow_optax_with_no_more_state(name, settings, float64):
    makers = getattr(jn, name), of_optax(name)
    (ours, state), (expected, usual) = (train(f(0.1, **settings), *random_run()) for f in makers)
    # optax computes Adafactor's decay, ADOPT's limit and GaLore's bases in float32.
    accuracy = 1e-6 if name in ("adafactor", "adopt", "galore") else 1e-10
    chex.assert_trees_all_close(ours, expected, rtol=0, atol=accuracy)
    sizes = [sum(x.size for x in jax.tree.leaves(s) if x.size > 1) for s in (state, usual)]
    assert sizes[0] <= sizes[1]


def test_adaptive_clipping_follows_optax(float64):
    pair = (library.adaptive_grad_clip(0.7) for library in (jn, optax))
    chex.assert_trees_all_close(*(train(x, *random_run())[0] for x in pair), rtol=0, atol=1e-10)


@pytest.mark.parametrize("reset", [False, True])
def test_lookahead_follows_optax_on_plain_parameters(reset, float64):
    params, grads = random_run(steps=14)
    fast, state = train(jn.lookahead(jn.adam(0.1), 4, 0.3, reset), params, grads)
    both, usual = (
        optax.LookaheadParams.init_synced(params),
        optax.lookahead(optax.adam(0.1), 4, 0.3, reset),
    )
    memory = usual.init(both)
    for step in range(14):
        gradient = {name: g[step] for name, g in grads.items()}
        updates, memory = jax.jit(usual.update)(gradient, memory, both)
        both = optax.apply_updates(both, updates)
    chex.assert_trees_all_close((fast, jn.evaluation_params(state, fast)), (*both,), atol=1e-10)


@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize("period", [2, 3])
def test_sam_follows_optax(opaque, period, float64):
    gradient = jax.grad(lambda x: jnp.sum(jnp.cosh(x * x[::-1] - 1)))

    def end(sam, normalize, library):
        adversary = library.chain(normalize(), library.sgd(0.05))
        optimizer = sam(library.adam(0.1), adversary, period, opaque_mode=opaque)
        extra = {"grad_fn": lambda x, _: gradient(x)} if opaque else {}

        def step(_, carry):
            updates, state = optimizer.update(gradient(carry[0]), *carry[::-1], **extra)
            return carry[0] + updates, state

        start = jnp.array([0.3, -1.0, 2.0])
        return jax.lax.fori_loop(0, 12, step, (start, optimizer.init(start)))[0]

    expected = end(optax.contrib.sam, optax.contrib.normalize, optax)
    np.testing.assert_allclose(end(jn.sam, jn.normalize, jn), expected, rtol=0, atol=1e-10)


def arguments(library, name):
    parameters = inspect.signature(getattr(library, name)).parameters.values()
    return [(p.name, p.default, p.kind) for p in parameters]


@pytest.mark.parametrize("name", [*LATER, "lookahead", "sam"])
def test_later_recipes_take_the_arguments_of_optax(name):
    ours, usual = (inspect.signature(f).parameters for f in (getattr(jn, name), of_optax(name)))
    for (a, x), (b, y) in zip(ours.items(), usual.items(), strict=True):
        assert a == b
        assert x.default == y.default or callable(y.default)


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
