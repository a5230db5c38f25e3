"""Our transformations inside other libraries, and theirs inside ours."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_notes as jn
from tests.helpers import hard_gradients, outputs, trajectory

X = np.random.default_rng(0).standard_normal((16, 3), "f")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda library: optax.chain(optax.clip(1.0), library.adamw(0.1), optax.scale(0.5)),
        lambda library: optax.MultiSteps(library.adam(0.1), 3),
        lambda library: optax.apply_if_finite(library.adam(0.1), 3),
        lambda library: optax.inject_hyperparams(library.sgd)(0.1, 0.9),
        lambda library: library.chain(optax.scale_by_adam(), optax.ema(0.5), library.sgd(0.1)),
    ],
)
def test_either_library_can_wrap_the_other(wrap, float64):
    paths = [trajectory(wrap(library), hard_gradients(30)) for library in (jn, optax)]
    np.testing.assert_allclose(*paths, atol=1e-10)


def test_multisteps_inside_and_outside_with_half_precision():
    gradients = jnp.ones((4, 2), jnp.bfloat16)
    inside = jn.chain(jn.identity(), optax.MultiSteps(jn.adam(0.5), 2))
    for optimizer in inside, optax.MultiSteps(jn.adam(0.5), 2):
        assert trajectory(optimizer, gradients, jnp.zeros(2, jnp.bfloat16))[-1, 0] == -1


def test_extra_arguments_reach_optax_links():
    def f(x):
        return jnp.sum(x**2)

    optimizer = jn.chain(jn.sgd(1.0), optax.scale_by_backtracking_linesearch(20))
    x = jnp.ones(2)
    updates, _ = optimizer.update(2 * x, optimizer.init(x), x, value=f(x), grad=2 * x, value_fn=f)
    assert f(x + updates) < f(x)


def test_state_passes_through_flax_serialization():
    serialization = pytest.importorskip("flax.serialization")
    optimizer = jn.chain(jn.add_noise(0.1, 0.5), jn.switch(jn.adam(0.1), jn.swats(), at=2))
    _, state = outputs(optimizer, jnp.ones((3, 2)))
    restored = serialization.from_bytes(optimizer.init(jnp.ones(2)), serialization.to_bytes(state))
    chex.assert_trees_all_equal(*[optimizer.update(jnp.ones(2), s) for s in (state, restored)])


def test_flax_nnx_optimizer():
    nnx = pytest.importorskip("flax.nnx")

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean((model(X) - 1) ** 2))(model))

    def train(transformation):
        model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)
        for _ in range(5):
            step(model, optimizer)
        return model, optimizer

    (ours, optimizer), (theirs, _) = train(jn.adamw(0.1)), train(optax.adamw(0.1))
    np.testing.assert_allclose(ours(X), theirs(X), atol=1e-4)
    assert jn.current_learning_rate(optimizer.opt_state) == pytest.approx(0.1)
    model, _ = train(jn.partition({"bias": jn.frozen(), "kernel": jn.adam(0.1)}))
    assert not model.bias[...].any()


def test_equinox_loop():
    @eqx.filter_jit
    def step(model, optimizer, state):
        grads = eqx.filter_grad(lambda model: jnp.mean((jax.vmap(model)(X) - 1) ** 2))(model)
        updates, state = optimizer.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state

    def train(optimizer):
        model = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
        state = optimizer.init(eqx.filter(model, eqx.is_array))
        for _ in range(5):
            model, state = step(model, optimizer, state)
        return jax.vmap(model)(X)

    np.testing.assert_allclose(train(jn.adamw(0.1)), train(optax.adamw(0.1)), atol=1e-4)


@pytest.mark.parametrize(("recipe", "settings"), [(jn.adamw, {"weight_decay": 0.0}), (jn.muon, {})])
def test_injected_settings_may_be_zero_and_optax_finds_them(recipe, settings):
    optimizer = optax.inject_hyperparams(recipe)(0.1, **settings)
    state = optimizer.init(X)
    assert optax.tree.get(state, "learning_rate") == pytest.approx(0.1)
    state = optax.tree.set(state, learning_rate=jnp.array(0.25))
    usual = recipe(0.25, **settings)
    found, expected = jax.jit(optimizer.update)(X, state, X), usual.update(X, usual.init(X), X)
    np.testing.assert_allclose(found[0], expected[0], atol=1e-4)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lookahead(optax.sgd(0.3), 3, 0.5),
        optax.contrib.sam(optax.sgd(0.3), optax.sgd(0.01)),
        optax.contrib.sam(optax.sgd(0.3), optax.sgd(0.01), opaque_mode=True),
        optax.contrib.sophia(optax.linear_schedule(0.1, 0.0, 200), b1=0.8, weight_decay=0.0),
    ],
    ids=["lookahead", "sam", "opaque sam", "sophia"],
)
def test_the_wrappers_of_optax_train_in_fit(optimizer):
    def loss(w, x):
        return jnp.mean((x @ (w - 1)) ** 2)

    np.testing.assert_allclose(jn.fit(loss, np.zeros(3), optimizer, X, 200).params, 1, atol=0.01)
