"""What a function captures is read at each call, and only its form decides what is compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_notes as jn
from tests.helpers import compilations

X = np.array([0.5, -1.5], "float32")


def nested(c, table):
    """Ways to say c·table·x²/2."""

    def term(x):
        return c * table @ x**2 / 2

    def counted(carry):
        return carry[0] + 1, carry[1] + term(carry[2]) / 2, carry[2]

    return {
        "plain": term,
        "jit": jax.jit(term),
        "checkpoint": jax.checkpoint(term),
        "cond": lambda x: jax.lax.cond(x[0] > 0, term, jnp.sum, x),
        "fori_loop": lambda x: jax.lax.fori_loop(0, 2, lambda _, total: total + term(x) / 2, 0.0),
        "while_loop": lambda x: jax.lax.while_loop(lambda s: s[0] < 2, counted, (0, 0.0, x))[1],
        "map": lambda x: jax.lax.map(jax.jit(term), jnp.stack([x, x])).mean(),
    }


@pytest.mark.parametrize("name", nested(0, 0))
def test_other_numbers_and_arrays_in_a_nested_program_compile_nothing(name):
    table = np.array([1.0, 2.0])
    for turn, c in enumerate([0, 1, 2.5]):
        table *= 2
        with compilations() as compiled:
            product = jn.hessian(nested(c, table)[name], X) @ X
        np.testing.assert_allclose(product, c * table * X)
        assert not (turn and compiled)


def test_a_float64_array_changed_in_place_is_seen_through_a_cached_jit():
    table = np.array([1.0, 2.0])
    f = jax.jit(lambda x: table @ x**2 / 2)
    f(X)  # JAX now holds a rounded copy of the table
    for _ in range(2):
        table *= 2
        np.testing.assert_allclose(jn.hessian(lambda x: f(x), X) @ X, table * X)


@pytest.mark.parametrize("kind", ["custom_jvp", "custom_vjp"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_rule_is_read_at_each_call_and_an_operator_when_it_is_made(kind, dtype):
    slope, table = {}, np.ones(2, dtype)
    f = getattr(jax, kind)(lambda x: x @ x)
    if kind == "custom_jvp":
        f.defjvp(lambda x, t: (f(*x), slope["now"] * (table * x[0]) @ t[0]))
    else:
        f.defvjp(lambda x: (f(x), x), lambda x, g: (slope["now"] * (table * x) * g,))
    for slope["now"], table[0] in (2.0, 1), (3.0, 1), (3.0, 5):
        H, expected = jn.hessian(f, X), slope["now"] * table[0]
        slope["now"] = 100.0
        assert H.dense()[0, 0] == expected


def test_an_operator_keeps_the_data_and_the_arrays_that_it_was_made_with():
    data, table = np.ones((64, 2), "float32"), np.ones(64, "float32")
    H = jn.hessian(
        lambda x, rows, scale: scale[0] * (table * (rows @ x) ** 2).mean(), X, data, args=table
    )
    data[:], table[:] = 0, 0
    np.testing.assert_array_equal(H.dense(), 2)


def test_a_number_that_is_not_varied_does_not_spoil_a_solutions_derivative():
    def solution(a):
        return jn.minimize(lambda x: (x - a) ** 2 + (x * 0.0) ** 4.0, 0.0).params

    assert jax.grad(solution)(2.0) == pytest.approx(1)


def test_a_callback_made_inside_the_function_compiles_once_and_reaches_its_own_log():
    def logging_to(log):
        def loss(w):
            jax.debug.callback(lambda x: log.append(float(x)), w)
            return w * jax.pure_callback(lambda: np.float32(len(log) >= 0), jnp.float32(0))

        return loss

    first, second = [], []
    jn.fit(logging_to(first), 1.0, jn.sgd(1.0), epochs=1)
    with compilations() as compiled:
        jn.fit(logging_to(first), 2.0, jn.sgd(1.0), epochs=1)
    jn.fit(logging_to(second), 3.0, jn.sgd(1.0), epochs=1)
    assert (first, second, compiled) == ([1, 2], [3], [])


def _line(w):
    return w


# Each takes the function that reads a number c, and gives a result that equals c.
READERS = {
    "schedule": lambda c: -jn.fit(_line, 0.0, jn.sgd(lambda _: c()), epochs=1).params,
    "wrapped schedule": lambda c: (
        -jn.fit(_line, 0.0, jn.schedule_free_sgd(lambda _: c()), epochs=1).params
    ),
    "optax": lambda c: -jn.fit(_line, 0.0, optax.sgd(c()), epochs=1).params,
    "pointwise": lambda c: jn.fit(_line, 0.0, jn.pointwise(lambda g: c() * g), epochs=1).params,
    "eager schedule": lambda c: -(o := jn.sgd(lambda _: c())).update(1.0, o.init(0.0))[0],
    "eager pointwise": lambda c: jn.pointwise(lambda g: c() * g).update(1.0, ())[0],
    "eager search": lambda c: jn.newton().update(
        -2 * c(),
        jn.newton().init(0.0),
        0.0,
        value=c() ** 2,
        grad=-2 * c(),
        value_fn=lambda x: (x - c()) ** 2,
    )[0],
    "method": lambda c: (
        -jn.minimize(_line, 0.0, optax.sgd(c()), max_steps=1, record_path=True).path[1]
    ),
    "metric": lambda c: jn.fit(
        _line, 0.0, jn.sgd(0.0), epochs=1, metrics={"c": lambda w: w + c()}
    ).metrics["c"],
    "constraint": lambda c: jn.minimize(jnp.square, 0.0, equalities=lambda x: x - c()).params,
    "projection": lambda c: (
        jn.minimize(jnp.square, 9.0, projection=lambda x: jnp.maximum(x, c())).params
    ),
    "operator": lambda c: 1 / jn.conjugate_gradient(lambda x: c() * x, 1.0).params,
    "move": lambda c: (
        jn.anneal(lambda x: -x, 0.0, move=lambda key, x: 0 * x + c(), steps=1, chains=1).params
    ),
}


@pytest.mark.parametrize("name", READERS)
def test_every_kind_of_function_is_read_anew_and_compiled_once(name):
    for turn, c in enumerate([0.5, 2.0, 3.0]):
        with compilations() as compiled:
            found = READERS[name](lambda c=c: c)
        assert float(found) == pytest.approx(c, rel=1e-4)
        assert not (turn and compiled)


def test_the_same_optimizer_sees_a_changed_global_even_if_it_calls_the_loss():
    scale = {}

    def update(grads, state, params, *, value_fn, **_):
        return scale["now"] * value_fn(params + 1), state

    probing = optax.GradientTransformationExtraArgs(lambda _: (), update)
    plain = jn.pointwise(lambda g: scale["now"] * g)
    for scale["now"] in 2.0, 3.0:
        for optimizer in probing, plain:
            assert jn.fit(_line, 0.0, optimizer, epochs=1).params == scale["now"]
        assert plain.update(1.0, ())[0] == scale["now"]


def test_a_function_with_neither_mode_is_refused_by_name():
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (g,))

    def f(x):
        return jax.lax.while_loop(lambda y: y < 9, lambda y: y * y, identity(x))

    with pytest.raises(TypeError, match="a while_loop rules out reverse mode"):
        jn.minimize(f, 2.0)
