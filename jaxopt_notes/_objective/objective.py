"""The one reading of a user's problem: function, model, arguments, data and devices."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxopt_notes._core import inputs, trees
from jaxopt_notes._core.compilation import precise
from jaxopt_notes._core.coordinates import Coordinates
from jaxopt_notes._core.replay import Mean, Replacement
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.tracing import Traced, trace
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes._objective import calling, means, models, reading
from jaxopt_notes._objective.batches import Batched, Batches, checked_rows, is_ragged, rows_in
from jaxopt_notes._objective.calling import Loss, Mode, Output, Source
from jaxopt_notes._objective.derivatives import Local, by_forward_mode, second_order
from jaxopt_notes._objective.devices import Layout
from jaxopt_notes._objective.means import Need, Structure, Sums
from jaxopt_notes._objective.models import State
from jaxopt_notes._objective.spool import File
from jaxopt_notes._objective.streams import as_stream

R = TypeVar("R")


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """A function of the moving leaves alone, over all rows of its data.

    It is a pytree of arrays and of the function's form. The user's own objects stay in ``source``,
    which does not enter compiled code, so that it neither identifies a program nor outlives a call.
    """

    params: Tree  # the moving leaves, in the user's dtypes
    state: State
    batches: Any  # a Batched
    layout: Layout
    function: Any = None  # a Traced of (params, state, batch, key)
    structure: Structure = dataclasses.field(default_factory=Structure)
    takes_key: bool = False
    weights: Sequence[Any] | None = None  # for each mean, its weight per row of the whole data set
    source: Any = None  # a Source
    file: File | None = None  # of a stream

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        arrays = self.params, self.state, self.batches, self.function, self.weights
        return arrays, (self.layout, self.structure, self.takes_key)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Any) -> "Objective":
        (params, state, batches, function, weights), (layout, structure, takes_key) = arrays, static
        return cls(params, state, batches, layout, function, structure, takes_key, weights)

    @classmethod
    def of(
        cls,
        fn: Loss,
        params: Tree,
        data: Tree = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> "Objective":
        """``read`` the problem and one pass of any stream, and trace the function as it is now."""
        return cls.read(fn, params, data, batch_size, **options).with_data(data)

    def with_data(self, data: Tree) -> "Objective":
        """Traced, after reading one pass of ``data`` if that is a stream."""
        if (stream := as_stream(data, "data")) is None:
            return self.traced()
        file = File(stream.batches(Layout()))
        objective = dataclasses.replace(self, batches=file.spool, file=file).traced()
        if trees.is_traced(objective):
            raise TypeError("a stream cannot be read under jit, vmap or grad; pass arrays")
        return objective

    @classmethod
    def read(
        cls,
        fn: Loss,
        params: Tree,
        data: Tree = None,
        batch_size: int | None = None,
        *,
        args: Any = (),
        only: Selection = None,
        mesh: Mesh | None = None,
        mode: Mode = Mode.ANALYSIS,
        output: Output = calling.scalar,
        key: jax.Array | None = None,
        lengths: Collection[int] = (),
    ) -> "Objective":
        """Check and convert what the user gave. There is no trace yet, nor batches of a stream."""
        stream = as_stream(data, "data")
        given = {"the parameters": params, "args": args, "data": None if stream else data}
        inputs.check_labels(
            [x for name, tree in given.items() for x in inputs.label_axes(tree, name)]
        )
        held = None if stream or data is None else checked_rows(data)
        batches = Batches.of(held, batch_size, lengths)

        def example() -> Tree:
            return next(stream.batches(Layout())) if stream else batches.examples[0]

        source = Source(calling.checked_function(fn), output, mode, reading.arguments(args), key)
        moving, source, layout = reading.parameters(source, params, only, mesh, example)
        batches = None if stream else placed(batches, layout)  # type: ignore[assignment]
        return cls(moving, models.state_of(source.fixed), batches, layout, source=source)

    def changed(self, **changes: Any) -> "Objective":
        """With another ``fn``, ``output`` or ``mode``, and yet to be traced."""
        source = dataclasses.replace(self.source, **changes)
        return dataclasses.replace(self, source=source, function=None, weights=None)

    def traced(self, examples: Sequence[Tree] | None = None) -> "Objective":
        """With its function as it is now, for batches of the given shapes or else its own."""
        source = self.source
        examples = self.batches.examples if examples is None else examples
        positional = 1 + (examples[0] is not None) + len(source.args)
        takes_key = source.mode is Mode.TRAINING and calling.takes_key(source.fn, positional)
        key = source.key if takes_key else None
        params = each(_wide_shape, self.params)
        calls = [(params, self.state, example, key) for example in examples]
        with self.layout.entered():
            function = trace(source, *calls)
            structure = means.structure_of(function, source, calls)
        changed = {"function": self.layout.put(function), "structure": structure}
        return dataclasses.replace(self, takes_key=takes_key, **changed)

    @property
    def output_names(self) -> Tree:
        """The structure of what the traced function returns."""
        output = self.function.forms[0][1].output
        return output.fill([0] * len(output.statics))[0]

    @property
    def output_shapes(self) -> Tree:
        """Those of what the traced function returns for a batch."""
        call = each(_wide_shape, self.params), self.state, self.batches.examples[0]
        return jax.eval_shape(lambda *call: self.function(*call, None)[0], *call)

    def over(self, batches: Batched) -> "Objective":
        return dataclasses.replace(self, batches=batches)

    def with_model(self, params: Tree, state: State) -> "Objective":
        return dataclasses.replace(self, params=params, state=state)

    def holding(self, leaves: Tree) -> "Objective":
        """With those of its moving leaves held fixed, and yet to be traced."""
        source, moving = self.source, trees.without(self.params, leaves)
        held = trees.without(self.params, moving)
        given, fixed = trees.merge(held, source.given), trees.merge(held, source.fixed)
        dtypes = each(lambda x: x.dtype, moving)
        return self.changed(dtypes=dtypes, given=given, fixed=fixed).with_model(moving, self.state)

    def on_device(self) -> "Objective":
        """For many calls, so that none has to send what the function captured again."""
        function = Traced(self.function.captured.apart(), self.function.forms)
        return dataclasses.replace(self, function=placed(function, self.layout))

    def whole(self, moving: Tree, state: State | None = None) -> Tree:
        """The parameters as the user wrote them, and on the user's mesh."""
        leaves = models.with_state(trees.merge(moving, self.source.given), state or {})
        return models.tied(self.layout.handed_back(leaves))

    # On trees.

    def on(
        self, params: Tree, state: State, batch: Tree, key: Any = None, given: Any = None
    ) -> tuple[tuple[Tree, State], list[Mean]]:
        """The output and the state after one batch, and the means in it.

        Those are replaced by any that are ``given``, or else divided by their share of ``weights``.
        """
        if self.weights is not None:
            shares = [each(lambda x: x * rows_in(batch), x) for x in self.weights]
            given = given or [Replacement()] * len(shares)
            given = [x._replace(weight=share) for x, share in zip(given, shares, strict=True)]
        call: Any = Traced.with_means
        if not self.structure.has_reverse_mode:
            call = functools.partial(by_forward_mode, call)
        return call(self.function, given, params, state, self.layout.by_rows(batch), key)

    def average(self, fn: Callable[[State, Tree, Any], tuple[Tree, State]], key: Any = None) -> Any:
        """The mean by rows of ``fn(state, batch, key)``, and the last state.

        Each batch gets a key of its own, and the state that the one before left.
        """

        def on(carry: tuple[State, Any], batch: Tree) -> tuple[tuple[State, Any], Tree]:
            state, key = carry
            key, now = (
                (key, key) if key is None or self.batches.is_single else jax.random.split(key)
            )
            y, state = fn(state, batch, now)
            return (state, key), y

        (state, _), mean = self.batches.mean(on, (self.state, key))
        return mean, state

    def sums(self, params: Tree, key: Any, wanted: Sequence[bool], given: Any = None) -> Any:
        """For each wanted mean, its ``Sums`` over all rows."""

        def on(state: State, batch: Tree, key: Any) -> tuple[list[Sums | None], State]:
            (_, state), found = self.on(params, state, batch, key, given)
            pairs = zip(found, wanted, strict=True)
            return [Sums.of(x, rows_in(batch)) if ok else None for x, ok in pairs], state

        return self.average(on, key)[0]

    def weighed(self, params: Tree, key: Any = None) -> "Objective":
        """With its data's ``weights``, so that each batch's loss estimates that on all rows."""
        pairs = zip(self.to_pool, self.structure.needs, strict=True)
        wanted = [ok and need < Need.VALUE for ok, need in pairs]
        if self.weights is not None or self.batches.is_single or not any(wanted):
            return self
        sums = self.sums(params, key, wanted)
        return dataclasses.replace(self, weights=[x and trees.nonzero(x.weight) for x in sums])

    @property
    def to_pool(self) -> tuple[bool, ...]:
        return self.structure.to_pool(is_ragged(self.batches.examples), self.weights is not None)

    def pooled(self, params: Tree, key: Any = None) -> Sequence[Sums | None]:
        """The sums over all rows of the means that need them."""
        if not any(self.to_pool):
            return ()
        return means.pooled(functools.partial(self.sums, params, key, self.to_pool), self.structure)

    def mean(self, params: Tree, key: Any = None, sums: Any = None) -> tuple[Tree, State]:
        """The output that one call on all rows would give, and the state after them.

        If these rows are a part of the data, ``sums`` are those that were pooled over the whole.
        """
        if sums is None:
            sums = () if self.batches.is_single else self.pooled(params, key)
        given = means.replacing(sums) or None
        return self.average(
            lambda state, rows, key: self.on(params, state, rows, key, given)[0], key
        )

    def value_and_gradient(self, params: Tree, key: Any = None) -> tuple[tuple[Any, Tree], State]:
        """``mean``, and the gradient of its first number.

        Where no mean needs its value first, each batch is computed only once.
        """
        weighed = self.weighed(params, key)

        def with_gradient(fn: Callable[[Tree], Any]) -> tuple[tuple[Any, Tree], State]:
            def first(params: Tree) -> tuple[jax.Array, Any]:
                output, state = fn(params)
                return jax.tree.leaves(output)[0], (output, state)

            gradient, (output, state) = jax.grad(first, has_aux=True)(params)
            return (output, gradient), state

        if any(weighed.to_pool) and not self.batches.is_single:
            return with_gradient(lambda params: weighed.mean(params, key))
        return weighed.average(lambda *call: with_gradient(lambda x: weighed.on(x, *call)[0]), key)

    # On one real vector, in float32 or wider.

    @property
    def coordinates(self) -> Coordinates:
        return Coordinates(self.params)

    @property
    def size(self) -> int:
        return self.coordinates.size

    @property
    def dtype(self) -> Any:
        return self.coordinates.dtype

    @property
    def eps(self) -> float:
        """The relative error of the Hessian's products: that of the coarsest type in sight."""
        wide, example = each(_wide_shape, self.params), self.batches.examples[0]
        errors = [
            float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves((self.output_shapes, wide))
        ]
        if self.function.form(wide, self.state, example, None).derivatives:
            jax.eval_shape(lambda: errors.append(self.at(self.point).eps))
        return max(errors)

    @property
    def noise(self) -> float:
        """That of any half precision which the function itself converts to; else 0."""
        steps = (step for _, form in self.function.forms for step in form.program.all_steps())
        types = {x for step in steps for name, x in step.settings if name == "new_dtype"}
        halves = (x for x in types if jnp.issubdtype(x, jnp.floating) and x.itemsize < 4)
        return max((float(jnp.finfo(x).eps) for x in halves), default=0.0)

    @property
    def point(self) -> jax.Array:
        return self.flat(self.params)

    def flat(self, tree: Tree) -> jax.Array:
        return self.layout.replicated(self.coordinates.flat(tree))

    def tree(self, x: jax.Array) -> Tree:
        """The moving leaves with the given coordinates."""
        return self.layout.like_params(self.coordinates.tree(self.layout.replicated(x)))

    def rounded(self, x: jax.Array) -> Tree:
        """Likewise, in the user's dtypes."""
        return each(lambda new, old: new.astype(old.dtype), self.tree(x), self.params)

    def output(self, x: jax.Array) -> Tree:
        return self.mean(self.tree(x))[0]

    def value(self, x: jax.Array) -> jax.Array:
        return self.output(x).astype(x.dtype)

    def flat_output(self, x: jax.Array) -> jax.Array:
        tree = self.output(x)
        return Coordinates(tree).flat(tree).astype(x.dtype)

    def terms(self, x: jax.Array) -> jax.Array:
        """The numbers that the function returns for all batches, as one vector."""

        def on(batch: Tree) -> jax.Array:
            (tree, _), _ = self.on(self.tree(x), self.state, batch)
            return Coordinates(tree).flat(tree).astype(x.dtype)

        return self.batches.concatenated(on)

    def at(self, x: jax.Array) -> Local:
        """The derivatives at ``x``. Where the value is NaN or infinite, the products are NaN."""
        return self._local(x, self.tree)

    def near_params(self) -> Local:
        """Likewise at the parameters, on trees of real numbers, which stay split as those are."""
        return self._local(self.coordinates.real(self.params), self.coordinates.complex)

    def _local(self, x: Tree, tree: Callable[[Tree], Tree]) -> Local:
        weighed = self.weighed(tree(x))
        if self.batches.is_single or any(weighed.to_pool):
            local = second_order(lambda x: self.mean(tree(x))[0].astype(_dtype(x)), x)
        else:
            local = weighed._batch_by_batch(x, tree)
        valid = jnp.where(jnp.isfinite(local.value), 1.0, jnp.nan)
        return local._replace(product=lambda v: each(lambda y: y * valid, local.product(v)))

    def _batch_by_batch(self, x: Tree, tree: Callable[[Tree], Tree]) -> Local:
        """Where the whole is the mean of its parts, no derivative has to pass through the loop."""
        errors = []

        def mean_of(part: Callable[[Local], Tree]) -> Tree:
            def on(state: State, batch: Tree, _: None) -> tuple[Tree, State]:
                def value(x: Tree) -> jax.Array:
                    return self.on(tree(x), state, batch)[0][0].astype(_dtype(x))

                local = second_order(value, x)
                errors.append(local.eps)
                return part(local), state

            return self.average(on)[0]

        value, gradient = mean_of(lambda local: local[:2])
        return Local(value, gradient, lambda v: mean_of(lambda local: local.product(v)), errors[0])


def _dtype(x: Tree) -> Any:
    return Coordinates(x).dtype


def placed(tree: Tree, layout: Layout) -> Tree:
    return jax.tree.map(inputs.on_device, tree) if layout.mesh is None else layout.put(tree)


def _wide_shape(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, np.float32 if x.dtype.itemsize < 4 else x.dtype)


def analysis(fn: Callable[..., R]) -> Callable[..., R]:
    """``precise`` for a function of an objective, whose arguments and results may be on a mesh."""
    program = precise(fn)

    @functools.wraps(fn)
    def run(objective: Objective, *args: Any, **kwargs: Any) -> R:
        layout = objective.layout
        with layout.entered():
            found = program(objective, *layout.put(args), **kwargs)
        if objective.file is not None:  # it must outlive the program's reading
            jax.block_until_ready(found)
        return layout.handed_back(found)

    return run
