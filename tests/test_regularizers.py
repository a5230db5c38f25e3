import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.test_util import check_grads

import jaxopt_notes as jn

R = jn.regularizers
IDS = np.array([[7, 7, -1], [3, 7, 3]])


def by_id(x):
    return [x[i == IDS] for i in (7, 3, -1)]


# How to make each penalty, and its formula at strength 1 for a 2 × 3 matrix.
PENALTIES = {
    "l0": (R.l0, np.count_nonzero),
    "l1": (R.l1, lambda x: abs(x).sum()),
    "l2": (R.l2, np.linalg.norm),
    "ridge": (R.ridge, lambda x: (abs(x) ** 2).sum() / 2),
    "elastic_net": (
        lambda s: R.elastic_net(s, 0.3),
        lambda x: (0.3 * abs(x) + 0.35 * abs(x) ** 2).sum(),
    ),
    "group rows": (R.group_lasso, lambda x: np.linalg.norm(x, axis=1).sum()),
    "group columns": (lambda s: R.group_lasso(s, 0), lambda x: np.linalg.norm(x, axis=0).sum()),
    "group ids": (
        lambda s: R.group_lasso(s, groups=IDS),
        lambda x: sum(map(np.linalg.norm, by_id(x))),
    ),
    "exclusive rows": (R.exclusive_lasso, lambda x: (abs(x).sum(1) ** 2).sum()),
    "exclusive ids": (
        lambda s: R.exclusive_lasso(s, groups=IDS),
        lambda x: sum(abs(group).sum() ** 2 for group in by_id(x)),
    ),
}
everywhere = pytest.mark.parametrize("name", PENALTIES)
differentiable = pytest.mark.parametrize("name", list(PENALTIES)[1:])
X = np.array([[0.5, -2.0, 1.25], [3.0, 0.1, -0.75]])


@everywhere
@pytest.mark.parametrize(
    "x", [X, X * (X > 0), X + 1j * X[::-1]], ids=["dense", "sparse", "complex"]
)
def test_value(name, x, float64):
    make, formula = PENALTIES[name]
    assert make(0.3)(x) == pytest.approx(0.3 * formula(x), rel=1e-12)


@everywhere
@given(
    x=arrays(float, (2, 3), elements=st.floats(-5, 5).map(lambda v: round(v, 3))),
    turn=st.sampled_from([1.0, np.exp(0.7j)]),
    strength=st.floats(0, 2),
    step=st.floats(0, 2),
)
def test_the_prox_beats_nearby_points(name, x, turn, strength, step):
    make, formula = PENALTIES[name]
    x = turn * x
    with jax.enable_x64():
        best = np.asarray(make(strength).prox(x, step))

    def objective(y):
        return step * strength * formula(y) + (abs(y - x) ** 2).sum() / 2

    rng = np.random.default_rng(0)
    moves = rng.standard_normal((150, 2, 3)) * (rng.random((150, 2, 3)) < 0.4)
    rivals = best + turn * moves * 10 ** rng.uniform(-5, 0.5, (150, 1, 1))
    rivals = [*rivals, *(best * (moves[:30] == 0)), x]
    assert objective(best) <= min(map(objective, rivals)) + 1e-12


@differentiable
def test_derivatives(name, float64):
    penalty = PENALTIES[name][0](0.3)
    check_grads(penalty, (X,), order=2, modes=("fwd", "rev"))
    check_grads(lambda x: penalty.prox(x, 0.5), (X,), order=1, modes=("fwd", "rev"))
    zeros = np.zeros((2, 3))
    assert penalty(zeros) == 0
    assert not jax.grad(penalty)(zeros).any()
    chex.assert_tree_all_finite(jax.hessian(penalty)(zeros))


def test_l0_refuses_to_be_differentiated():
    with pytest.raises(TypeError, match="no useful gradient"):
        jax.grad(R.l0(0.1))(X)


@pytest.mark.parametrize("name", ["l1", "l2", "group rows", "group ids"])
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_norms_at_any_scale(name, scale):
    make, formula = PENALTIES[name]
    penalty = make(1.0)
    np.testing.assert_allclose(penalty(scale * X), scale * formula(X), rtol=1e-5)
    np.testing.assert_allclose(jax.grad(penalty)(scale * X), jax.grad(penalty)(X), rtol=1e-5)
    np.testing.assert_allclose(penalty.prox(scale * X, scale), scale * penalty.prox(X), rtol=1e-5)


@everywhere
def test_half_precision_jit_vmap_and_bad_strengths(name):
    make, formula = PENALTIES[name]
    half = jnp.array(400 * X, jnp.float16)
    assert make(1.0)(half) == pytest.approx(formula(400 * X), rel=1e-5)
    assert make(1.0).prox(half).dtype == jnp.float16
    both = jax.jit(jax.vmap(lambda s: (make(s)(X), make(s).prox(X))))(jnp.array([0.5, -0.5]))
    np.testing.assert_allclose(both[1][0], make(0.5).prox(X), rtol=1e-6)
    assert np.isnan(both[0][1])
    assert np.isnan(both[1][1]).all()
    with pytest.raises(ValueError, match="strength"):
        make(-0.5)
    with pytest.raises(ValueError, match="step"):
        make(0.5).prox(X, -1)


@pytest.mark.parametrize(
    "only",
    [
        "*/w",
        {"layer": {"w": True, "b": False}, "step": False},
        lambda p: jax.tree.map(lambda x: x.ndim > 1, p),
    ],
)
def test_chosen_leaves(only):
    params = {"layer": {"w": jnp.array(X), "b": jnp.ones(3)}, "step": jnp.int32(5)}
    penalty = R.l1(10.0, only=only)
    assert jax.jit(penalty)(params) == pytest.approx(10 * abs(X).sum())
    moved = penalty.prox(params)
    assert not moved["layer"]["w"].any()
    assert moved["layer"]["b"] is params["layer"]["b"]
    assert moved["step"] is params["step"]


def test_the_norm_and_groups_reach_across_leaves():
    params = {"a": [3.0, 1.0], "b": 4.0}
    assert R.l2(1.0)(params) == pytest.approx(26**0.5)
    assert R.group_lasso(1.0, groups={"a": [0, 1], "b": 0})(params) == pytest.approx(6)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: R.l1(0.1, only="kernel")({"w": X}), "matches no leaf"),
        (lambda: R.group_lasso(0.1, 1)({"bias": X[0]}), "leaf 'bias'.*no axis 1"),
        (
            lambda: R.group_lasso(0.1, groups=[0, 1])({"w": X}),
            r"ids of shape \(2, 3\) for leaf 'w'",
        ),
        (lambda: R.group_lasso(0.1, 0, groups=IDS), "either axis or groups"),
        (lambda: R.elastic_net(0.1, 1.5), "l1_ratio"),
    ],
)
def test_bad_input(use, message):
    with pytest.raises(ValueError, match=message):
        use()
