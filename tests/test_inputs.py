"""Problems as users really pose them come out right, or are refused, at every entry point."""

import functools
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
import scipy.optimize
import scipy.sparse
from jax.experimental.ode import odeint

import jaxopt_notes as jn
from tests.entry_points import ENTRY_POINTS
from tests.helpers import compilations

START = np.array([0.25], "float32")
Y = np.array([1.0, 0.5, 2.0, 1.5, 0.0, 1.0, 3.0])
WEIGHTS = np.array([1.0, 0.0, 9.0, 2.0, 0.0, 0.0, 4.0])
CASES = {}


def case(*, skip=()):
    """A kind of input: a function of ``check``, which poses a problem at the entry point."""

    def register(fn):
        CASES[fn.__name__] = fn, skip
        return fn

    return register


def answers(exact):
    """Of a NumPy function of one float64 number, by SciPy and by differences."""
    x, h = float(START[0]), 1e-4
    slope = (exact(x + h) - exact(x - h)) / (2 * h)
    return {
        "minimum": scipy.optimize.minimize_scalar(exact, (0, 1), tol=1e-10).x,
        "value": exact(x),
        "curvature": (exact(x + h) - 2 * exact(x) + exact(x - h)) / h**2,
        "gauss_newton": slope**2 / (2 * exact(x)),
    }


def squares(w, y):
    return ((w[0] - y) ** 2).mean()


def ridged(strength):
    return lambda w: np.mean((w - Y) ** 2) + strength * w * w


@case()
def captured_values(check):
    box, array, scope = types.SimpleNamespace(), np.zeros(1), {}

    def f(w, y):
        return squares(w, y) + (scope["number"] + box.number + array) @ w**2

    for i, (scope["number"], box.number, array[0]) in enumerate([(0, 0, 0), (1, 0, 0), (1, 2, 6)]):
        with compilations() as compiled:
            check(lambda w, y: f(w, y), ridged(scope["number"] + box.number + array[0]))
        assert not (i and compiled)


@case()
def values_in_nested_programs_and_rules(check):
    numbers = {}

    @jax.custom_vjp
    def ruled(w):
        return numbers["rule"] * w * w

    ruled.defvjp(lambda w: (ruled(w), w), lambda w, g: (2 * numbers["rule"] * w * g,))

    def body(total, w):
        return total + numbers["loop"] * w * w, None

    @jax.jit
    def f(w, y):
        return jax.lax.scan(body, squares(w, y), w)[0] + ruled(w[0]) + numbers["jit"] * w[0] ** 2

    for numbers["jit"], numbers["loop"], numbers["rule"] in (0.0, 0.0, 1.0), (1.0, 2.0, 4.0):
        check(lambda w, y: f(w, y), ridged(sum(numbers.values())))


def weighted(w, batch):
    y, weights = batch
    inside = jax.jit(jn.losses.mse)(w + 0 * y, y, weights)
    return inside + jn.losses.weighted_mean((w - 2 * y) ** 2, y > 0.7) + squares(w, y) + w @ w


def exactly_weighted(w):
    own = np.mean((w - 2 * Y[Y > 0.7]) ** 2)
    return np.average((w - Y) ** 2, weights=WEIGHTS) + own + ridged(1)(w)


# These add up their batches.
SUMS = "least_squares", "maximum_likelihood"


@case(skip=SUMS)
def weighted_means(check):
    check(weighted, exactly_weighted, data=(Y, WEIGHTS), size=2)


@case(skip=(*SUMS, "sweep", "eigenvalues", "gauss_newton"))
def weighted_means_in_a_stream(check):
    def stream():
        return ((Y[a:b], WEIGHTS[a:b]) for a, b in [(0, 2), (2, 4), (4, 7)])

    check(weighted, exactly_weighted, data=stream)


@case()
def arguments_and_chosen_leaves(check):
    def f(params, y, strength, table):
        return squares(params["w"], y) + strength * table[0] * params["z"] * params["w"][0] ** 2

    options = {"args": (0.5, [2.0, 0.0])} | ({} if check.name == "evaluate" else {"only": "w"})
    check(f, ridged(3), start={"w": START, "z": 3.0}, **options)


@case(skip=["dual_ascent"])  # which compiles for minutes with an ODE solver inside
def reverse_mode_only(check):
    def f(w, y):
        return squares(odeint(lambda z, t, w: w + 0 * z, 0 * w, jnp.arange(2.0), w)[1], y)

    check(f, ridged(0))


@case()
def forward_mode_only(check):
    def f(w, y):
        _, summed = jax.lax.while_loop(
            lambda c: c[0] < 4, lambda c: (c[0] + 1, c[1] + w), (0, 0 * w)
        )
        return squares(summed / 4, y)

    check(f, ridged(0))


@case()
def model_modes(check):
    """Training sees a constant more, which leaves its minimum where it is."""

    def f(model, y, train):
        assert model[1].inference != train
        return squares(model[0], y) + 5.0 * train

    check(f, ridged(0), start=(START, eqx.nn.inference_mode(eqx.nn.Dropout(0.5))))


@case()
def debugging_modes(check):
    with (
        jax.debug_nans(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        check(lambda w, y: jn.losses.mse(jnp.broadcast_to(w, y.shape), y, y >= 0), ridged(0))


@case()
def input_as_users_hold_it(check):
    class Tensor:
        def __array__(self, dtype=None, copy=None):
            return START

    check(squares, ridged(0), start=Tensor(), data=pandas.Series(Y))
    check(squares, ridged(0), start=[0.25], data=np.ma.array(Y))


TIMES = 1.7e9 + np.linspace(0, 60, 7)
FRAME = pandas.DataFrame({"a": Y, "b": Y})


def _reading(array):
    return {"f": lambda w, y: squares(w, y) + (w * array).mean()}


REFUSED = {
    "times": ({"data": TIMES}, "float32 would lose"),
    "frequencies": ({"data": 5.3e9 + np.linspace(-2e4, 2e4, 200)}, "subtract that offset"),
    "times in args": ({"args": (TIMES,)}, r"args\[0\] varies by"),
    "captured times": (_reading(TIMES), "that the function reads varies"),
    "times in a jitted function": (
        {"f": jax.jit(_reading(TIMES.copy())["f"])},
        "that the function reads varies",
    ),
    "large integers": ({"data": np.full(7, 5 * 10**9)}, "beyond 32 bits"),
    "large integers in args": ({"args": np.array([5 * 10**9])}, "beyond 32 bits"),
    "captured large integers": (_reading(np.array([5 * 10**9])), "beyond 32 bits"),
    "a mask": ({"data": np.ma.masked_equal([1.0, -999.0], -999)}, "masked array"),
    "a masked start": ({"start": np.ma.masked_equal([-999.0], -999)}, "masked array"),
    "rows in two orders": ({"data": (FRAME, FRAME.a[::-1])}, "same labels in different orders"),
    "columns in two orders": (
        {"data": FRAME, "start": pandas.Series([0.0, 1.0], ["b", "a"])},
        "same labels in different orders",
    ),
    "two lists": ({"data": [Y.tolist(), Y.tolist()]}, r"a tuple such as \(xs, ys\)"),
    "sparse data": ({"data": scipy.sparse.csr_matrix(np.eye(3))}, r"toarray\(\)"),
    "integers among floats": (
        {"f": lambda p, y: squares(p["w"] + p["b"], y), "start": {"w": np.ones(1, int), "b": 0.0}},
        "'w' holds integers",
    ),
}


def _refusal(given, message, check):
    with pytest.raises((TypeError, ValueError), match=message):
        check(**{"f": squares, "exact": ridged(0)} | given)


CASES |= {name: (functools.partial(_refusal, *row), ()) for name, row in REFUSED.items()}


@pytest.mark.parametrize(
    ("kind", "entry_point"),
    [
        (kind, name)
        for kind, (_, skip) in CASES.items()
        for name in ENTRY_POINTS
        if name not in skip
    ],
)
def test_inputs(kind, entry_point):
    quantity, measure = ENTRY_POINTS[entry_point]

    def check(f, exact, start=START, data=Y, size=None, **options):
        found = float(measure(f, start, data, size, **options))
        assert found == pytest.approx(answers(exact)[quantity], rel=1e-3)

    check.name = entry_point
    CASES[kind][0](check)


@pytest.mark.parametrize(
    "data",
    [
        np.linspace(0, 1, 10**6),
        np.random.default_rng(0).normal([1e4, 0, 1], [1, 1e-12, 0], (1000, 3)),
        1.7e9 + 3600.0 * np.arange(9000),
        2000 + np.arange(7000) / 365,
        np.array([0.1 + 0.2, 0.3, 0.3, 0.3]),
    ],
)
def test_ordinary_float64_data_passes(data):
    score = jn.evaluate(lambda w, rows: w * rows.mean(), 1.0, data, None)
    assert score.value == pytest.approx(data.mean(), rel=1e-3)


def test_a_start_of_integers_only_is_varied_but_an_index_is_not():
    def f(p):
        return ((p["w"][p["order"]] - jnp.array([3, 4.5])) ** 2).sum() + (p["b"] - 1) ** 2

    found = jn.minimize(f, {"w": np.array([1, 1]), "b": 0, "order": np.array([1, 0])}).params
    np.testing.assert_allclose([*found["w"], found["b"]], [4.5, 3, 1], rtol=1e-5)


LOWER = pandas.Series([0.0, 1.0], ["a", "b"])


def _validated(data, validation):
    return jn.fit(lambda w, rows: w * rows.mean(), 1.0, jn.sgd(0.1), data, validation=validation)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: _validated(FRAME, FRAME[["b", "a"]]), "columns of validation have the same"),
        (lambda: _validated(lambda: [FRAME], lambda: [FRAME[["b", "a"]]]), "different orders"),
        (lambda: jn.minimize(jnp.sum, LOWER, bounds=(LOWER[::-1], 9)), "different orders"),
        (lambda: jn.minimize(jnp.sum, [0], bounds=(0, np.array([5 * 10**9]))), "beyond 32 bits"),
        (lambda: jn.losses.mse(np.zeros(1), np.array([5 * 10**9])), "targets holds integers"),
        (lambda: jn.losses.mse(TIMES, TIMES + 1), "predictions varies by"),
        (lambda: jn.losses.mse(FRAME.a, FRAME.b[::-1]), "different orders"),
        (lambda: jn.losses.mae([1, 1], np.ma.masked_equal([1, -999], -999)), "masked array"),
        (lambda: jn.linear_least_squares(np.c_[TIMES, TIMES**0], Y), "A varies by"),
        (lambda: jn.linear_least_squares(FRAME, FRAME.a[::-1]), "different orders"),
        (lambda: jn.conjugate_gradient(scipy.sparse.eye(2), [1, 1]), "sparse matrix"),
        (lambda: jn.split((FRAME, FRAME.a[::-1])), "different orders"),
        (lambda: jax.jit(lambda x: jn.taylor(squares, x, lambda: [Y]).value)(START), "a stream"),
    ],
)
def test_other_arguments_are_checked_alike(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("data", [Y, lambda: iter([Y[:2], Y[2:4], Y[4:]])])
def test_the_fits_add_up_their_batches(data):
    def residuals(w, y):
        return w - y

    line = jn.least_squares(residuals, 0.0, data=data, batch_size=3)
    likely = jn.maximum_likelihood(lambda w, y: -((w - y) ** 2) / 2, 0.0, data=data, batch_size=3)
    found = line.params, line.standard_errors, likely.params, likely.standard_errors
    np.testing.assert_allclose(found, [Y.mean(), Y.std(ddof=1) / 7**0.5, Y.mean(), 7**-0.5], 1e-5)
