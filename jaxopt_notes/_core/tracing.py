"""Users' functions as values. Tracing reads all that they capture, now and once.

The result is a pytree whose leaves are the captured arrays and numbers, and whose static part is
the form. So as an argument of a compiled function it is found by form, not by identity.
"""

import contextlib
import dataclasses
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import linear_util

from jaxopt_notes._core import inputs, rounded_copies, trees
from jaxopt_notes._core.compilation import Skeleton, separate
from jaxopt_notes._core.forms import Aside, Captured, Findings, Program, Reader, is_hashable
from jaxopt_notes._core.replay import Mean, Replacement, Replacements, replay
from jaxopt_notes._core.trees import Tree

Arguments = tuple[Any, ...]
"""Arrays, or ``ShapeDtypeStruct``s in their place, and any hashable options."""

UNSUPPORTED = TypeError, ValueError, NotImplementedError, RuntimeError
"""What JAX and its libraries raise for a derivative that a function does not have."""

# JAX traces a jitted function or a loop's body once, and then misses what changes in its globals.
# Its caches are keyed on this context, so with a new value they hold nothing.
_generation, _generations = jax.make_user_context(0), itertools.count(1)
_FORMS_KEPT = 256


@dataclasses.dataclass(frozen=True)
class Form:
    """A function at one signature, less what it captured."""

    program: Program
    output: Skeleton
    derivatives: tuple[Program, ...]  # where it has rules of its own, they show what those read
    opaque: tuple[Hashable, ...]
    held: Aside  # the objects whose ids are in ``opaque``
    loops: bool

    @functools.cached_property
    def run(self) -> Callable[..., Any]:
        """``replay``. Under ``jit``, so that a program's many uses of it share their tracing."""
        program = self.program
        return jax.jit(lambda *arguments: replay(program, *arguments))


@functools.lru_cache(_FORMS_KEPT)
def _interned(form: Form) -> Form:
    return form


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A function that can be called with arguments like those that it was traced on."""

    captured: Captured
    forms: tuple[tuple[Hashable, Form], ...] = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: Any) -> Tree:
        return self.with_means(None, *args)[0]

    def with_means(self, replacements: Replacements | None, *args: Any) -> tuple[Tree, list[Mean]]:
        """The output with its marked means replaced, and what those would have been."""
        form = self.form(*args)
        if replacements is None:
            replacements = [Replacement()] * form.program.means
        outputs, means = form.run(self.captured, _numbers(args)[0], [*replacements])
        return form.output.fill(outputs), means

    def form(self, *args: Any) -> Form:
        return dict(self.forms)[signature(args)]

    def sharing(self, other: "Traced") -> "Traced":
        """With ``other``'s copy of each NumPy array that both captured."""
        arrays = [
            theirs if isinstance(x, np.ndarray) and _is_copy(theirs, x) else x
            for x, theirs in zip(self.captured.arrays, other.captured.arrays, strict=False)
        ]
        arrays += self.captured.arrays[len(arrays) :]
        return Traced(self.captured._replace(arrays=arrays), self.forms)


def _is_copy(x: Any, of: np.ndarray) -> bool:
    return not trees.is_traced(x) and x.dtype == of.dtype and np.array_equal(x, of)


def _numbers(args: Arguments) -> tuple[list[Any], Skeleton]:
    return separate(args, also=jax.ShapeDtypeStruct)


def signature(args: Arguments) -> Hashable:
    numbers, skeleton = _numbers(args)
    return skeleton, *((np.shape(x), _dtype(x)) for x in numbers)


def _dtype(x: Any) -> Any:
    dtype = x.dtype if hasattr(x, "dtype") else type(x)
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def trace(fn: Callable[..., Tree], *examples: Arguments) -> Traced:
    """``fn`` as it is now, for arguments like each example. The first may be differentiated by."""
    traced, findings = _trace(fn, examples)
    if not jax.enable_x64.value:
        if rounded_copies.refresh(findings.arrays):
            traced, _ = _trace(fn, examples)
        _check_rounding(fn, examples[0], traced.captured)
    return traced


def _trace(fn: Callable[..., Tree], examples: Sequence[Arguments]) -> tuple[Traced, Findings]:
    by_signature = {signature(args): args for args in examples}
    captured, findings, parts = _read(fn, by_signature.values())
    derivatives: Sequence[tuple[Program, ...]] = [()] * len(parts)
    if findings.nested or findings.rules:
        # Callbacks are known only by identity, which is what the first trace is kept for.
        with _generation(next(_generations)):
            captured, anew, parts = _read(fn, by_signature.values())
            if anew.rules:
                derivatives = [
                    _derivatives(program, captured, args, findings)
                    for (program, _), args in zip(parts, by_signature.values(), strict=True)
                ]
    opaque = tuple(map(_identity, findings.opaque))
    forms = [
        _interned(Form(*part, derived, opaque, Aside(findings.opaque), findings.loops))
        for part, derived in zip(parts, derivatives, strict=True)
    ]
    return Traced(captured, tuple(zip(by_signature, forms, strict=True))), findings


def _identity(x: Any, depth: int = 4) -> Hashable:
    """Each trace makes a callback anew. It is the same one if its code and its contents are."""
    parts: Any = None
    if isinstance(x, types.FunctionType):
        cells = [*map(_contents, x.__closure__ or ())]
        if str(x.__module__).startswith("jax."):  # whose dicts are not a user's log
            cells = [(*cell.items(),) if isinstance(cell, dict) else cell for cell in cells]
        parts = x.__code__, x.__globals__, x.__defaults__, x.__kwdefaults__, *cells
    elif isinstance(x, functools.partial):
        parts = x.func, x.args, *x.keywords.items()
    elif dataclasses.is_dataclass(x) and type(x).__module__.startswith("jax."):
        parts = [getattr(x, field.name) for field in dataclasses.fields(x)]
    elif type(x) is tuple:
        parts, depth = x, depth + 1
    if parts is not None and depth:
        return type(x), *(_identity(part, depth - 1) for part in parts)
    return (id(type(x)), x) if is_hashable(x) else id(x)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return cell


def _jaxpr(fn: Callable[..., Tree], args: Arguments) -> tuple[Any, Skeleton]:
    """The jaxpr from the numbers in ``args`` to those in the output, and the rest of that."""
    (numbers, skeleton), rest = _numbers(args), []

    def flat(*numbers: Any) -> list[Any]:
        outputs, output_skeleton = separate(fn(*skeleton.fill(numbers)))
        rest.append(output_skeleton)
        return outputs

    return jax.make_jaxpr(flat)(*numbers), rest[0]


def _read(fn: Any, examples: Any) -> tuple[Captured, Findings, list[tuple[Program, Skeleton]]]:
    """The jaxprs end here, and with them JAX's copies of the arrays that they captured."""
    reader = Reader()
    parts = [(reader.read(jaxpr), rest) for jaxpr, rest in (_jaxpr(fn, x) for x in examples)]
    return reader.captured, reader.findings, parts


def _derivatives(
    program: Program, captured: Captured, args: Arguments, findings: Findings
) -> tuple[Program, ...]:
    """The first derivative's form, and the second's if the first still holds rules."""
    _fix_backward_rules(program, findings)
    numbers, moving = _numbers(args)[0], len(_numbers(args[:1])[0])

    def fn(captured: Captured, first: list[Any], others: list[Any]) -> list[Any]:
        outputs, _ = replay(program, captured, first + others, [Replacement()] * program.means)
        return [*filter(trees.is_float, outputs)]

    def reverse(fn: Any, captured: Captured, first: list[Any], others: list[Any]) -> list[Any]:
        outputs, pull_back = jax.vjp(lambda first: fn(captured, first, others), first)
        return pull_back(outputs)[0]

    def forward(fn: Any, captured: Captured, first: list[Any], others: list[Any]) -> list[Any]:
        return jax.jvp(lambda first: fn(captured, first, others), (first,), (first,))[1]

    found: list[Program] = []
    for modes in (reverse, forward), (forward, reverse):
        reader = Reader(captures=False)
        for mode in modes:
            with contextlib.suppress(*UNSUPPORTED):
                derivative = functools.partial(mode, fn)
                jaxpr = jax.make_jaxpr(derivative)(captured, numbers[:moving], numbers[moving:])
                found.append(reader.read(jaxpr))
                fn = derivative
                break
        findings.arrays += reader.findings.arrays
        if not reader.findings.rules:
            break
    return tuple(found)


def _fix_backward_rules(program: Program, findings: Findings) -> None:
    """JAX calls a backward rule anew for each gradient. From now on its first trace answers."""
    for step in program.steps:
        for body in step.bodies:
            _fix_backward_rules(body, findings)
        if step.name == "custom_vjp_call":
            equation = step.equation.value
            backward = equation.params["bwd"]
            once = linear_util.wrap_init(
                _traced_once(backward, findings), debug_info=backward.debug_info
            )
            step.equation.value = equation.replace(params={**equation.params, "bwd": once})


def _traced_once(backward: Any, findings: Findings) -> Callable[..., Any]:
    traces: dict[Hashable, tuple[Any, Skeleton, list[Any]]] = {}

    def run(*args: Any) -> Any:
        if (key := signature(args)) not in traces:
            traced, rest = _jaxpr(backward.call_wrapped, args)
            # An array that JAX has not had to round is still the user's own.
            constants = [x.copy() if isinstance(x, np.ndarray) else x for x in traced.consts]
            findings.arrays += [weakref.ref(x) for x in traced.consts if isinstance(x, np.ndarray)]
            traces[key] = traced.jaxpr, rest, constants
        jaxpr, rest, constants = traces[key]
        return rest.fill(jax.core.eval_jaxpr(jaxpr, constants, *_numbers(args)[0]))

    return run


def _check_rounding(fn: Callable[..., Tree], args: Arguments, captured: Captured) -> None:
    """Refuse a captured array that 32 bits spoil. Only a trace in 64 bits shows the original."""
    if not any(map(inputs.may_be_spoiled, captured.arrays)):
        return
    args = jax.tree.map(lambda x: _abstract(x) if trees.is_array(x) else x, args)
    originals = []
    with jax.enable_x64(), contextlib.suppress(*UNSUPPORTED):  # it may not run in 64 bits
        originals = _read(fn, [args])[0].arrays
    for x in originals:
        inputs.check_32_bits(x, inputs.captured_name(x))


def _abstract(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, _dtype(x))
