"""Small tools that several test files use."""

import contextlib

import jax
import numpy as np

import jaxopt_notes as jn


def hard_gradients(steps=300, size=6, seed=0):
    """Gradients of both signs and of sizes from 1e-6 to 1e2, a tenth of them zero."""
    rng = np.random.default_rng(seed)
    sizes = 10 ** rng.uniform(-6, 2, (steps, size))
    sizes[:, 0], sizes[:, 1] = 1e-6, 1e2
    return rng.choice([-1, 0, 1], (steps, size), p=[0.45, 0.1, 0.45]) * sizes


def trajectory(optimizer, gradients, start=None):
    """The parameters after each step."""
    if start is None:
        start = np.linspace(-1, 2, gradients.shape[1]).astype(gradients.dtype)

    def step(carry, gradient):
        params, state = carry
        updates, state = optimizer.update(gradient, state, params)
        params = jn.apply_updates(params, updates)
        return (params, state), params

    return jax.lax.scan(step, (start, optimizer.init(start)), gradients)[1]


def outputs(transformation, inputs):
    """What a transformation makes of each input in turn, and its last state."""

    def step(state, x):
        y, state = transformation.update(x, state, jax.tree.map(jax.numpy.ones_like, x))
        return state, y

    state = transformation.init(jax.tree.map(lambda x: x[0], inputs))
    state, ys = jax.lax.scan(step, state, inputs)
    return ys, state


@contextlib.contextmanager
def compilations():
    """Collect a list with one entry for each program compiled inside the block."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def random_tree(shapes, seed=0, steps=None, dtype="float32"):
    """Normal numbers in the given shapes, with a leading axis of ``steps`` if that is given."""
    rng, lead = np.random.default_rng(seed), () if steps is None else (steps,)
    return {f"leaf{i}": rng.standard_normal(lead + s).astype(dtype) for i, s in enumerate(shapes)}


def train(optimizer, params, gradients):
    """The parameters and the state after a step for each row of a tree of gradients."""

    def step(carry, gradient):
        updates, state = optimizer.update(gradient, carry[1], carry[0])
        return (jn.apply_updates(carry[0], updates), state), None

    return jax.jit(lambda p, g: jax.lax.scan(step, (p, optimizer.init(p)), g)[0])(params, gradients)
