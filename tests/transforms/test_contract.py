"""What every transformation promises."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxopt_notes as jn
from jaxopt_notes.transforms.rules import Role
from jaxopt_notes.transforms.value import rule_of


def scaled_by_sum(total, g):
    return total + g, total * g


def halving(gain):
    return gain / 2, lambda g: (gain * g).astype(g.dtype)


def harmonic(t):
    return jn.scale(1 / (t + 1))


def squash(g):
    return jnp.tanh(g)


def halfway(offset, u):
    return (offset - u) / 2, u


def by_length(memory, squares):
    return memory, jn.scale(memory / (1 + squares))


def halved(g, _):
    return g / 2


def jittered(key, g):
    return g + jax.random.normal(key, g.shape, g.dtype)


DOUBLE = optax.scale(2.0)
SCHEDULE = optax.linear_schedule(0.5, 0.0, 10)

NOT_TRANSFORMATIONS = [
    *["like_torch", "Transformation", "Traits", "piece"],
    *["apply_updates", "current_learning_rate", "evaluation_params"],
]
COVERED_BY_A_RECIPE = [
    *["averaging", "schedule_free", "schedule_free_sgd", "variance_reduction", "in_eigenbasis"],
    *["orthogonalize", "scale_by_shape", "at_least", "clip", "hutchinson", "running_curvature"],
    *["excursion", "gradient_at", "in_kl_basis", "recall", "slow_weights"],
]

# Each entry makes a transformation from one setting in (0, 1).
MAKERS = {
    **{
        name: getattr(jn, name)
        for name in [*jn.optimizers.__all__, *jn.transforms.__all__]
        if name not in NOT_TRANSFORMATIONS + COVERED_BY_A_RECIPE
    },
    **{f"like_torch.{name}": getattr(jn.like_torch, name) for name in jn.like_torch.__all__},
    "add_noise": lambda x: jn.add_noise(x, 0.5),
    "auto": lambda x: jn.auto(10 + x),
    "belief": lambda x: jn.belief(x, jn.chain(jn.mean_square(x), jn.root(1e-8))),
    "cautious": lambda x: jn.cautious(jn.adam(x)),
    "chain": lambda x: jn.chain(jn.momentum(x), DOUBLE, jn.learning_rate(x)),
    "compressed": lambda x: jn.compressed(jn.adam(x)),
    "evaluated_at": lambda x: jn.chain(jn.sgd(x), jn.evaluated_at(halfway)),
    "every": lambda x: jn.every(2, jn.momentum(x)),
    "feedback": lambda x: jn.feedback({"squares": jn.mean_square(0.5)}, by_length, x),
    "frozen": lambda x: jn.chain(jn.frozen(), jn.scale(x)),
    "identity": lambda x: jn.chain(jn.identity(), jn.scale(x)),
    "in_space": lambda x: jn.in_space(jn.momentum(x), halved, halved),
    "let": lambda x: jn.let(jn.parallel(jnp.add, jn.recall("m"), jn.scale(x)), m=jn.momentum(x)),
    "lookahead": lambda x: jn.lookahead(jn.adam(x), 2, x, reset_state=True),
    "masked": lambda x: jn.masked(jn.momentum(x), "w"),
    "modulated": lambda x: jn.modulated(halving, x),
    "normalize": lambda x: jn.chain(jn.normalize(), jn.scale(x)),
    "on_matrices": lambda x: jn.on_matrices(jn.momentum(x)),
    "packed": lambda x: jn.packed(jn.adamw(x)),
    "parallel": lambda x: jn.parallel(jnp.add, a=jn.momentum(x), b=jn.identity()),
    "parameters": lambda x: jn.chain(jn.parameters(), jn.scale(x)),
    "partition": lambda x: jn.partition({"w": jn.adam(x), "*": jn.sgd(x)}),
    "pointwise": lambda x: jn.chain(jn.pointwise(squash), jn.scale(x)),
    "proximal": lambda x: jn.proximal(jn.sgd(x), jn.regularizers.l1(x)),
    "randomized": lambda x: jn.chain(jn.randomized(jittered), jn.scale(x)),
    "ratio": lambda x: jn.ratio(jn.momentum(x), jn.chain(jn.mean_square(x), jn.root())),
    "recurrence": lambda x: jn.recurrence(scaled_by_sum, x),
    "restarted": lambda x: jn.restarted(2, jn.momentum(x)),
    "restore_units": lambda x: jn.restore_units(x, 1e-6),
    "root": lambda x: jn.chain(jn.mean_square(x), jn.root(x)),
    "running_max": lambda x: jn.chain(jn.mean_square(x), jn.running_max()),
    "sam": lambda x: jn.sam(jn.adam(x), jn.sgd(0.1)),
    "sign_momentum": lambda x: jn.sign_momentum(x, 0.99),
    "switch": lambda x: jn.switch(jn.adam(x), jn.sgd(x, 0.9), at=2),
    "switch_when_settled": lambda x: jn.switch_when_settled(jn.sgd(x), jn.momentum(x), 0.9, 1e-3),
    "timed": lambda x: jn.chain(jn.timed(harmonic), jn.scale(x)),
    "variance": lambda x: jn.variance(jn.mean_square(x), jn.momentum(x)),
    "opaque_sam": lambda x: jn.sam(jn.adam(x), jn.sgd(0.1), opaque_mode=True),
    "scheduled": lambda x: jn.adam(SCHEDULE, b1=x),
    "centered": lambda x: jn.rmsprop(x, centered=True, momentum=0.9),
    "dampened": lambda x: jn.like_torch.sgd(0.1, 0.9, dampening=x),
}


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def tree(dtype="float32"):
    values = np.array([0.0, 3e-3, -1.0, 300.0])
    if dtype.startswith("complex"):
        values = values * (1 + 0.5j)
    return {"w": jnp.array(values, dtype), "b": jnp.array(values[2], dtype)}


def bowl(params):
    floats = jax.tree.leaves([params["w"], params["b"]])
    return sum(jnp.sum((x * x.conj()).real).astype("float32") for x in floats) / 2


def losses_for(transformation):
    needed = Role.OBJECTIVE in rule_of(transformation).role
    return {"value_fn": bowl, "full_value_fn": bowl} if needed else {}


def step(transformation, params, state, grads):
    updates, state = transformation.update(grads, state, params, **losses_for(transformation))
    return jn.apply_updates(params, updates), state


def three_steps(transformation, params, grads):
    def body(carry, _):
        return step(transformation, *carry, grads), None

    return jax.lax.scan(body, (params, transformation.init(params)), length=3)[0]


def test_jitted_donated_steps_trace_once_and_match_scan(make):
    traces = []

    @jax.jit(donate_argnums=(1, 2))
    def counted_step(*args):
        traces.append(1)
        return step(*args)

    params = tree()
    state = make(0.5).init(params)
    for _ in range(3):
        params, state = counted_step(make(0.5), params, state, tree())
    chex.assert_trees_all_close(
        (params, state), three_steps(make(0.5), tree(), tree()), rtol=1e-5, atol=1e-7
    )
    counted_step(make(0.25), params, state, tree())
    assert len(traces) == 1


def test_vmap_over_a_setting(make):
    def final(setting):
        return three_steps(make(setting), tree(), tree())[0]["w"]

    np.testing.assert_allclose(jax.vmap(final)(jnp.array([0.25, 0.5]))[1], final(0.5), rtol=1e-5)


def test_dtypes_are_stable_and_results_agree(make, float64):
    """One tree mixes every dtype. A scan refuses a carry whose dtypes change."""
    dtypes = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
    params = {"w": {dtype: tree(dtype)["w"][:3] for dtype in dtypes}, "b": jnp.ones(())}
    grads = jax.tree.map(jnp.copy, params)
    grads["w"]["bfloat16"] = grads["w"]["float32"]
    final, state = three_steps(make(0.5), params, grads)

    chex.assert_trees_all_equal_dtypes(final, params)
    chex.assert_tree_all_finite((final, state))
    if make is MAKERS["compressed"]:  # its state is narrow on purpose
        return
    assert all(leaf.dtype.itemsize >= 4 or leaf.dtype == bool for leaf in jax.tree.leaves(state))
    if make not in (MAKERS["add_noise"], MAKERS["randomized"]):  # each leaf has its own noise
        for dtype in dtypes:
            wide = final["w"]["complex128" if "complex" in dtype else "float64"]
            narrow = np.asarray(final["w"][dtype]).astype(wide.dtype)
            np.testing.assert_allclose(narrow, wide, atol=20 * float(jnp.finfo(dtype).eps))


def test_leaves_that_are_not_floats_pass_through(make):
    others = {"count": jnp.arange(3), "flag": True, "key": jax.random.key(0), "none": None}
    params = {**tree(), **others, "index": jnp.arange(2)}
    grads = {**tree(), **others, "index": np.zeros(2, jax.dtypes.float0)}
    transformation = make(0.5)
    state = transformation.init(params)
    updates, _ = transformation.update(grads, state, params, **losses_for(transformation))
    moved = jn.apply_updates(params, updates)
    for name in [*others, "index"]:
        assert updates[name] is grads[name]
        assert moved[name] is params[name]
    assert np.isfinite(moved["w"]).all()


def with_a_matrix():
    return tree() | {"w": jnp.array([[0.5, 3e-3], [-1.0, 2.0]])}


def test_steps_are_the_same_with_injected_settings(make):
    injected = optax.inject_hyperparams(lambda setting: make(setting))(0.5)
    params, extra = with_a_matrix(), losses_for(make(0.5))

    @jax.jit
    def injected_step(params, state):
        updates, state = injected.update(with_a_matrix(), state, params, **extra)
        return jn.apply_updates(params, updates), state

    found = params, injected.init(params)
    for _ in range(3):
        found = injected_step(*found)
    expected = three_steps(make(0.5), params, params)[0]
    chex.assert_trees_all_close(found[0], expected, rtol=1e-4, atol=1e-6)


def test_steps_are_the_same_inside_the_optimizer_of_flax(make):
    nnx = pytest.importorskip("flax.nnx")
    transformation, params = jn.chain(make(0.5)), with_a_matrix()  # flax takes no bare number
    model = nnx.Dict(jax.tree.map(nnx.Param, params))
    optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)
    grads = jax.tree.map(jnp.copy, nnx.state(model))

    @nnx.jit
    def flax_step(model, optimizer):
        optimizer.update(model, grads, **losses_for(transformation))

    for _ in range(3):
        flax_step(model, optimizer)
    expected, state = three_steps(transformation, params, params)
    evaluated = jn.evaluation_params(optimizer.opt_state, nnx.state(model))
    chex.assert_trees_all_close(
        [nnx.to_pure_dict(x) for x in (nnx.state(model), evaluated)],
        [expected, jn.evaluation_params(state, expected)],
        rtol=1e-4,
        atol=1e-6,
    )


def test_a_gradient_of_another_shape_names_the_leaf(make):
    transformation = make(0.5)
    grads = {**tree(), "w": jnp.ones((4, 1))}
    with pytest.raises(ValueError, match=r"leaf 'w' has shape \(4, 1\)"):
        transformation.update(grads, transformation.init(tree()), tree())


def test_a_step_is_differentiable_at_a_zero_gradient(make):
    def moved(grads):
        return jnp.sum(step(make(0.5), tree(), make(0.5).init(tree()), grads)[0]["w"])

    zeros = jax.tree.map(jnp.zeros_like, tree())
    chex.assert_tree_all_finite(
        jax.jit(lambda g: (jax.grad(moved)(g), jax.jacfwd(moved)(g)))(zeros)
    )


def test_state_made_under_jit_is_sharded_like_the_parameters(make):
    split = NamedSharding(Mesh(jax.devices("cpu"), "x"), PartitionSpec("x"))
    params = jax.device_put({"w": jnp.ones(8), "b": jnp.ones(8)}, split)
    state = jax.jit(make(0.5).init)(params)
    big = [leaf for leaf in jax.tree.leaves(state) if leaf.shape == (8,)]
    assert all(leaf.sharding.is_equivalent_to(split, 1) for leaf in big)


def test_pickles_and_prints(make):
    transformation = make(0.5)
    restored = pickle.loads(pickle.dumps(transformation))
    assert repr(restored) == repr(transformation)
    assert "0.5" in repr(restored)
    assert "0x" not in repr(restored)
    assert jax.tree.leaves(restored) == jax.tree.leaves(transformation)
