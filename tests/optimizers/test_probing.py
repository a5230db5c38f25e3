"""Sophia and SVRG, which differentiate the loss themselves."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_notes as jn

RNG = np.random.default_rng(0)
ROWS, TARGETS, START = RNG.standard_normal((8, 3)), RNG.standard_normal(8), RNG.standard_normal(3)


def squares(w, rows=slice(None)):
    return jnp.mean((jnp.asarray(ROWS)[rows] @ w - jnp.asarray(TARGETS)[rows]) ** 2) / 2


def descend(optimizer, loss, batches, name="value_fn", **extra):
    """The parameters after a step on ``loss(w, batch)`` for each batch."""

    def step(carry, batch):
        w, state = carry
        losses = {name: lambda w: loss(w, batch), **extra}
        updates, state = optimizer.update(jax.grad(loss)(w, batch), state, w, **losses)
        return (w + updates, state), None

    return jax.lax.scan(step, (START, optimizer.init(START)), batches)[0][0]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"b1": 0.5, "b2": 0.7, "gamma": 2.0, "update_interval": 3, "weight_decay": 0.1},
        {"clip_threshold": None, "eps": 0.5, "gamma": 30.0},
        {"gamma": 9.0, "hessian_diagonal_fn": optax.contrib.hutchinson_estimator_diag_hessian()},
    ],
)
def test_sophia_follows_optax(settings, float64):
    def loss(w, row):
        return jnp.log1p(squares(w, row))

    batches = np.arange(60) % 8
    pair = [library.sophia(0.05, **settings) for library in (jn, optax.contrib)]
    ends = [descend(optimizer, loss, batches, "obj_fn") for optimizer in pair]
    np.testing.assert_allclose(*ends, rtol=0, atol=1e-10)


def test_sophia_follows_the_paper_with_the_corrections_of_optax(float64):
    """Algorithm 3, with m corrected for its bias and h a step late. The Hessian is diagonal."""
    w, m, h = START, 0, 0
    for t in range(40):
        m = 0.5 * m + 0.5 * w**3
        step = np.clip(m / (1 - 0.5 ** (t + 1)) / np.maximum(2 * h, 1e-8), -1, 1)
        h = 0.7 * h + 0.3 * 3 * w**2 if t % 4 == 0 else h
        w = w - 0.05 * (step + 0.1 * w)
    optimizer = jn.sophia(0.05, 0.5, 0.7, weight_decay=0.1, gamma=2.0, update_interval=4)
    ours = descend(optimizer, lambda w, _: jnp.sum(w**4) / 4, np.arange(40))
    np.testing.assert_allclose(ours, w, rtol=0, atol=1e-12)


def test_sophia_reports_the_share_that_it_does_not_clip(capsys):
    optimizer = jn.sophia(0.0, b2=0.0, gamma=1.0, verbose=True, print_win_rate_every_n_steps=2)
    centre = START + np.array([0.5, 3, 3])
    descend(optimizer, lambda w, _: jnp.sum((w - centre) ** 2), np.arange(3)).block_until_ready()
    jax.effects_barrier()
    assert capsys.readouterr().out == "step 2: 0.333 of the numbers are not clipped\n"


def test_the_probes_average_to_the_diagonal_of_the_hessian():
    def estimate(seed):
        probe = jn.hutchinson(jax.random.key(seed))
        return probe.update(START, probe.init(START), START, value_fn=squares)[0]

    found = jax.jit(jax.vmap(estimate))(np.arange(2000))
    assert (found.std(0) > 0.05).all()
    assert (abs(found.mean(0) - (ROWS**2).mean(0)) < 4 * found.std(0) / 2000**0.5).all()


def test_svrg_follows_the_paper_to_the_exact_minimum(float64):
    def gradient(w, i):
        return ROWS[i] * (ROWS[i] @ w - TARGETS[i])

    batches, w, path = np.random.default_rng(1).integers(8, size=2000), START, []
    for t, i in enumerate(batches):
        if t % 16 == 0:
            snapshot, mean = w, np.mean([gradient(w, j) for j in range(8)], 0)
        w = w - 0.08 * (gradient(w, i) - gradient(snapshot, i) + mean)
        path.append(w)
    early, late = (
        descend(jn.svrg(0.08, 16), squares, batches[:n], full_value_fn=squares) for n in (40, 2000)
    )
    np.testing.assert_allclose(early, path[39], rtol=0, atol=1e-12)
    np.testing.assert_allclose(late, np.linalg.lstsq(ROWS, TARGETS)[0], rtol=0, atol=1e-9)


@pytest.mark.parametrize("method", [jn.svrg(0.1, 2), jn.sophia(0.1, 0.0, 0.0, gamma=2.0)])
def test_a_part_of_the_parameters_is_differentiated_with_the_rest_in_place(method):
    def loss(p):
        return p["fixed"] * abs(p["z"] - 1j) ** 2

    optimizer = jn.partition({"fixed": jn.frozen(), "z": method})

    def step(_, carry):
        grads = jax.tree.map(jnp.conj, jax.grad(loss)(carry[0]))
        updates, state = optimizer.update(grads, *carry[::-1], value_fn=loss, full_value_fn=loss)
        return jn.apply_updates(carry[0], updates), state

    params = {"fixed": jnp.float32(3), "z": jnp.complex64(1)}
    end, _ = jax.lax.fori_loop(0, 300, step, (params, optimizer.init(params)))
    assert end["fixed"] == 3
    assert abs(end["z"] - 1j) < 1e-3


@pytest.mark.parametrize(
    ("optimizer", "missing"), [(jn.sophia(0.1), " value_fn=f"), (jn.svrg(0.1), "full_value_fn=f")]
)
def test_a_missing_loss_is_named(optimizer, missing):
    with pytest.raises(TypeError, match=missing):
        optimizer.update(1.0, optimizer.init(1.0), 1.0)
