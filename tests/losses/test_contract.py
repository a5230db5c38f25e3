"""What every loss promises."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.test_util import check_grads

import jaxopt_notes as jn
from tests.losses.catalogue import INPUTS, REGRESSION, ROWS, loss_named

everywhere = pytest.mark.parametrize("name", sorted({*jn.losses.__all__} - {"weighted_mean"}))


@everywhere
def test_derivatives_to_second_order_in_both_modes(name, float64):
    first, *rest = INPUTS[name]
    loss = jax.jit(lambda x: loss_named(name)(x, *rest))
    check_grads(loss, (first,), order=2, modes=("fwd", "rev"), eps=1e-6)


@everywhere
def test_weights_and_reductions(name):
    loss, inputs, weights = loss_named(name), INPUTS[name], np.arange(ROWS)
    each = np.asarray(loss(*inputs, reduction="none"))
    assert each.shape == (ROWS,)
    assert loss(*inputs) == pytest.approx(np.mean(each), rel=1e-5)
    assert loss(*inputs, weights=weights, reduction="sum") == pytest.approx(
        each @ weights, rel=1e-5
    )
    for scale in 1e-30, 1.0, 5e37:
        mean = loss(*inputs, weights=scale * weights)
        assert mean == pytest.approx(np.average(each, weights=weights), rel=1e-5)
    value, gradient = jax.value_and_grad(loss)(*inputs, weights=np.zeros(ROWS))
    assert value == 0
    assert not gradient.any()


@everywhere
def test_a_row_of_weight_zero_may_hold_nan(name):
    first, *rest = INPUTS[name]
    both = jax.jit(
        jax.value_and_grad(lambda x: loss_named(name)(x, *rest, weights=np.arange(ROWS)))
    )
    padded = first.copy()
    padded[0] = np.nan
    assert both(padded)[0] == both(first)[0]
    np.testing.assert_array_equal(both(padded)[1][1:], both(first)[1][1:])


@everywhere
def test_nan_predictions_give_nan(name):
    first, *rest = INPUTS[name]
    assert np.isnan(jax.jit(lambda x: loss_named(name)(x, *rest))(np.nan * first))


@everywhere
def test_shapes_never_broadcast(name):
    *rest, target = INPUTS[name]
    with pytest.raises(ValueError, match="shape"):
        loss_named(name)(*rest, target[:, None])
    with pytest.raises(ValueError, match="weights of shape"):
        loss_named(name)(*rest, target, weights=np.ones((ROWS, 1)))
    with pytest.raises(ValueError, match="weights must be finite and not negative"):
        loss_named(name)(*rest, target, weights=-np.ones(ROWS))
    with pytest.raises(ValueError, match="reduction"):
        loss_named(name)(*rest, target, reduction="average")


@everywhere
def test_half_precision_and_lists_are_computed_in_float32(name):
    first, *rest = INPUTS[name]
    half = jnp.array(first, jnp.bfloat16)
    value = loss_named(name)(half, *rest)
    assert value.dtype == jnp.float32
    assert value == pytest.approx(loss_named(name)(half.tolist(), *[x.tolist() for x in rest]))


@pytest.mark.parametrize("name", [name for name in INPUTS if name not in REGRESSION])
@pytest.mark.parametrize("wrong", [-2, 99])
def test_a_bad_label_is_an_error_or_nan_in_value_and_gradient(name, wrong):
    *rest, target = INPUTS[name]
    target = target.copy()
    target[2] = wrong
    with pytest.raises(ValueError, match=f"must be .* but hold .*{wrong}"):
        loss_named(name)(*rest, target)
    value, gradient = jax.jit(jax.value_and_grad(loss_named(name)))(*rest, target)
    assert np.isnan(value)
    assert np.isnan(gradient[2]).any()


INF = np.inf
LOG2 = np.log(2)
# Loss, inputs, options, value, and the gradient by the first input.
CORNERS = [
    ("cross_entropy", ([0, 0, -INF], 0), {}, LOG2, [-0.5, 0.5, 0]),
    ("cross_entropy", ([0, 0, -INF], 0), {"label_smoothing": 0.5}, LOG2, [-0.25, 0.25, 0]),
    ("cross_entropy", ([INF, 0], 0), {}, 0, [0, 0]),
    ("cross_entropy", ([3e38, 1e38], 1), {}, 2e38, [1, -1]),
    ("cross_entropy", ([40, 0], 0), {}, np.exp(-40), [-np.exp(-40), np.exp(-40)]),
    (
        "cross_entropy",
        ([[-INF, -INF], [0, 0]], [-1, 0]),
        {"ignore_label": -1},
        LOG2,
        [[0, 0], [-0.5, 0.5]],
    ),
    ("cross_entropy", ([[1, 2]], [7]), {"ignore_label": 7}, 0, [[0, 0]]),
    ("soft_cross_entropy", ([0, 0, -INF], [1, 0, 0]), {}, LOG2, [-0.5, 0.5, 0]),
    ("soft_cross_entropy", ([40, 0], [1, 0]), {}, np.exp(-40), None),
    ("nll", ([-LOG2, -LOG2, -INF], 0), {}, LOG2, [-1, 0, 0]),
    ("multiclass_hinge", ([0, 0.5, -INF], 0), {}, 1.5, [-1, 1, 0]),
    ("sigmoid_cross_entropy", ([INF, -INF], [1, 0]), {}, 0, [0, 0]),
    ("sigmoid_cross_entropy", (40, 1), {}, np.exp(-40), -np.exp(-40)),
    ("sigmoid_cross_entropy", ([3e38, 3e38], [0, 0]), {}, 3e38, [0.5, 0.5]),
    ("soft_margin", ([INF, -1e30], [1, 1]), {}, 5e29, [0, -0.5]),
    ("hinge", (INF, 1), {}, 0, 0),
    ("exponential", (INF, 1), {}, 0, 0),
    ("binary_cross_entropy", ([0, 1], [0, 1]), {}, 0, [0.5, -0.5]),
    ("binary_cross_entropy", (1e-20, 0), {}, 1e-20, 1),
    ("kl", ([1, 0, 0], [0.5, 0.5, 0]), {}, LOG2, [1 + LOG2, 0, 0]),
    ("kl", ([0, -INF, -INF], [-LOG2, -LOG2, -INF]), {"log": True}, LOG2, [1 + LOG2, 0, 0]),
    ("cosine_embedding", ([0, 0], [1, 2], 1), {}, 1, [0, 0]),
    ("cosine_embedding", ([3e30, 4e30], [1e-30, 0], 1), {}, 0.4, [-1.28e-31, 0.96e-31]),
    ("l1_hinge_embedding", ([0, 0], [0, 0], 1), {}, 0, [0, 0]),
    ("mae", (0, 0), {}, 0, 0),
    ("mae", ([3e38, 3e38], [0, 0]), {}, 3e38, [0.5, 0.5]),
    ("mbe", ([3e38, 0], [-3e38, 0]), {}, 3e38, [0.5, 0.5]),
    ("mse", ([2e19, 0], [0, 0]), {}, 2e38, [2e19, 0]),
    ("mse", ([1e-18] * 500, [0] * 500), {}, 1e-36, [4e-21] * 500),
    ("huber", (1e30, 0), {}, 1e30, 1),
    ("smooth_l1", (1e30, 0), {"beta": 1e-10}, 1e30, 1),
    ("pseudo_huber", (0, 0), {}, 0, 0),
    ("pseudo_huber", (1e30, 0), {"delta": 2}, 2e30, 2),
    ("pseudo_huber", (1e-15, 0), {}, 5e-31, 1e-15),
]


@pytest.mark.parametrize(("name", "inputs", "options", "value", "gradient"), CORNERS)
def test_corners(name, inputs, options, value, gradient):
    def loss(x):
        return loss_named(name)(x, *inputs[1:], **options)

    modes = jax.jit(
        lambda x: (loss(x), jax.grad(loss)(x), jax.jacfwd(loss)(x), jax.hessian(loss)(x))
    )
    found, reverse, forward, second = modes(jnp.array(inputs[0], float))
    chex.assert_tree_all_finite((found, reverse, forward, second))
    np.testing.assert_allclose(found, value, rtol=1e-5)
    if gradient is not None:
        np.testing.assert_allclose(reverse, gradient, rtol=1e-5)
        np.testing.assert_allclose(forward, gradient, rtol=1e-5)


def test_half_precision_has_the_range_of_float32():
    assert jn.losses.cross_entropy(jnp.array([30, 27], jnp.bfloat16), 0) == pytest.approx(
        0.04859, rel=1e-3
    )
    assert jn.losses.mse(jnp.float16(500), jnp.float16(200)) == 90_000
    assert jn.losses.mse(np.uint8([1]), np.uint8([201])) == 40_000


def test_the_curvature_at_a_tie_and_at_zero():
    np.testing.assert_allclose(
        jax.hessian(jn.losses.cross_entropy)(jnp.array([0, 0, -INF]), 0),
        [[0.25, -0.25, 0], [-0.25, 0.25, 0], [0, 0, 0]],
        atol=1e-7,
    )
    for name, curvature in [("sigmoid_cross_entropy", 0.25), ("pseudo_huber", 1), ("huber", 1)]:
        assert jax.hessian(loss_named(name))(0.0, 0.0) == pytest.approx(curvature)


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("hinge", (1.0, 0), "−1 or"),
        ("binary_cross_entropy", (0.5, -1), "targets must be between"),
        ("binary_cross_entropy", (2.5, 1), "probabilities must be between"),
        ("cross_entropy", ([1, 2, 3], 3), "class ids from 0 to 2"),
        ("cross_entropy", ([1, 2, 3], 0.5), "class ids from 0 to 2"),
        ("cross_entropy", ([[1, 2]], [[0, 1]]), "without its last axis"),
        ("soft_cross_entropy", ([1, 2, 3], [0, 1, 1]), "sum to 1"),
        ("kl", ([0.5, 0.5], np.log([0.5, 0.5])), "q must be probabilities"),
    ],
)
def test_labels_of_the_wrong_kind(name, inputs, message):
    with pytest.raises(ValueError, match=message):
        loss_named(name)(*inputs)


def test_weights_cover_leading_axes_and_can_be_differentiated_at_zero():
    predictions, targets = np.arange(6.0).reshape(2, 3), np.zeros((2, 3))
    assert jn.losses.mae(predictions, targets, [0, 1]) == 4
    by_weight = jax.grad(lambda w: jn.losses.mae(predictions, targets, w, "sum"))(jnp.zeros(2))
    np.testing.assert_array_equal(by_weight, [3, 12])


def test_complex_residuals():
    assert jn.losses.mse(3 + 4j, 0) == 25
    with pytest.raises(TypeError, match="real inputs"):
        jn.losses.huber(1j, 0)


@pytest.mark.parametrize("spread", [1, 100], ids=["ordinary", "overflowing"])
def test_large_inputs_give_the_numbers_of_their_rows(spread):
    rng = np.random.default_rng(0)
    logits, labels = spread * rng.standard_normal((40, 500), "f"), rng.integers(500, size=40)
    logits[0, labels[0]], logits[1, labels[1] - 1], logits[2], labels[2] = 40, -INF, np.nan, -1

    def total(logits, labels):
        each = jn.losses.cross_entropy(logits, labels, reduction="none", ignore_label=-1)
        return each.sum(), each

    gradient, each = jax.grad(total, has_aux=True)(logits, labels)
    by_row = jax.vmap(jax.grad(total, has_aux=True))(logits, labels)
    np.testing.assert_allclose(each, by_row[1], rtol=1e-5, equal_nan=False)
    np.testing.assert_allclose(gradient, by_row[0], rtol=1e-4, atol=1e-30, equal_nan=False)
    assert jn.losses.mse(np.full(20_000, 1e19), np.zeros(20_000)) == pytest.approx(1e38, rel=1e-5)


@pytest.mark.parametrize("masked", [False, True])
def test_a_large_soft_cross_entropy_and_its_slopes_in_both_arguments(masked):
    rng = np.random.default_rng(0)
    logits, targets = rng.standard_normal((40, 500), "f"), rng.dirichlet(np.ones(500), 40)
    logits[0, 0], targets[0] = 40, np.eye(500)[0]
    logits[0, 1] = -INF if masked else 0
    logs = np.nan_to_num(scipy.special.log_softmax(logits.astype(float), 1), neginf=0)
    each, pull_back = jax.vjp(
        lambda *x: jn.losses.soft_cross_entropy(*x, reduction="none"), logits, targets
    )
    by_logits, by_targets = pull_back(np.ones(40, "f"))
    assert each[0] == pytest.approx(np.exp(logits[0, 1:] - 40.0).sum(), rel=1e-5, abs=0)
    np.testing.assert_allclose(each[1:], -(targets * logs).sum(1)[1:], rtol=1e-5)
    np.testing.assert_allclose(by_logits, scipy.special.softmax(logits, 1) - targets, atol=1e-6)
    np.testing.assert_allclose(by_targets, -logs, atol=1e-5)


@pytest.mark.parametrize("size", [1, 1e-25, 1e25, 0])
def test_a_large_cosine_does_not_depend_on_the_length_of_a_vector(size):
    a, b = np.random.default_rng(0).standard_normal((2, 40, 500), "f")
    lengths = np.linalg.norm(a, axis=1, keepdims=True)
    own, other = a / lengths, b / np.linalg.norm(b, axis=1, keepdims=True)
    cosines = (own * other).sum(1, keepdims=True)
    factors, counts = np.ones((2, 40, 1), "f")
    factors[3], counts[3] = size, size > 0
    each, pull_back = jax.vjp(
        lambda a: jn.losses.cosine_embedding(a, b, np.ones(40), reduction="none"), a * factors
    )
    np.testing.assert_allclose(each, 1 - (counts * cosines)[:, 0], rtol=1e-6)
    slopes = counts * (cosines * own - other) / lengths
    np.testing.assert_allclose(pull_back(np.ones(40, "f"))[0] * factors, slopes, atol=1e-7)


@pytest.mark.parametrize("name", ["soft_cross_entropy", "kl", "cosine_embedding"])
def test_second_derivatives_in_both_arguments(name, float64):
    first, second, *rest = INPUTS[name]
    loss = jax.jit(lambda *pair: loss_named(name)(*pair, *rest))
    check_grads(loss, (first, second), order=2, modes=("fwd", "rev"), eps=1e-7, atol=1e-3)


def test_rows_may_be_split_over_an_explicit_axis():
    logits, labels = np.random.default_rng(0).standard_normal((8, 12), "f"), np.arange(8)
    both = jax.jit(jax.value_and_grad(jn.losses.cross_entropy))
    expected = both(logits, labels)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))):
        found = both(*jax.device_put((logits, labels), jax.P("data")))
    chex.assert_trees_all_close(jax.device_get(found), jax.device_get(expected), atol=1e-6)
