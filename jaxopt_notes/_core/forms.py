"""The form of a traced program: what is left of it when its arrays and numbers are taken out.

Programs of equal form differ only in what they captured, so one compiled program serves them all.
Numbers are taken out of the user's own code, also under ``jit``, loops, branches and
``checkpoint``. Any other nested program is *closed*: its numbers are part of the form.
"""

import dataclasses
import functools
import hashlib
import os
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxopt_notes._core import trees

BODIES = {
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
}
"""The primitives that a replay can enter, and the parameters that hold their programs."""

_RULES = "custom_jvp_call", "custom_vjp_call"
_INDEXING = "dynamic_slice", "dynamic_update_slice", "gather", "scatter", "scan", "while", "cond"
_CHEAP_POWERS = 2, 0.5, -0.5  # XLA replaces these by a product or a root, if it sees them
# A deep network repeats its constants in every layer. So a number that recurs in like operations
# gets only this many slots, which is more than would be equal by chance.
_SLOTS_PER_NUMBER = 4
_LIBRARIES = (
    os.path.join(jax.__path__[0], "_src", ""),
    os.path.join(os.path.dirname(os.path.dirname(__file__)), ""),
)
_CONTROL_FLOW = os.path.join(_LIBRARIES[0], "lax", "control_flow")  # it wraps users' functions


@jax.custom_jvp
def marked_mean(mean: jax.Array, weight: jax.Array) -> jax.Array:
    """``mean``. A trace shows that it is one, and the total ``weight`` that it was divided by."""
    return mean


marked_mean.defjvp(lambda primals, tangents: (primals[0], tangents[0]))


class Aside:
    """Holds something that takes no part in comparisons."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Aside)

    def __hash__(self) -> int:
        return 0


class Slot(NamedTuple):
    """Where a captured value is: among the scalars of a dtype, or else among the arrays."""

    dtype: str | None
    position: int


class Constant(NamedTuple):
    digest: Hashable
    held: Aside


Operand = int | Slot | Constant
"""An integer counts the program's constants, its inputs, and then the results of its steps."""


class Step(NamedTuple):
    name: str  # of the primitive, or "mean" for a marked one
    operands: tuple[Operand, ...]
    settings: tuple[tuple[str, Hashable], ...]
    bodies: tuple["Program", ...]  # of a step that is entered
    equation: Aside  # of one that is not, and else its parameters other than programs


@dataclasses.dataclass(frozen=True)
class Program:
    constants: tuple[Operand, ...]
    inputs: tuple[Any, ...]  # abstract values
    steps: tuple[Step, ...]
    outputs: tuple[Operand, ...]
    means: int  # how many marked means a replay meets

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.constants, self.inputs, self.steps, self.outputs))

    def __hash__(self) -> int:
        return self._hash

    def all_steps(self) -> Iterator[Step]:
        """Those of nested programs too, whether they are entered or closed."""
        for step in self.steps:
            yield step
            for nested in jax.tree.leaves((step.bodies, step.settings)):
                if isinstance(nested, Program):
                    yield from nested.all_steps()


class Captured(NamedTuple):
    arrays: list[Any]
    scalars: dict[str, Any]  # one vector for each dtype, or a list

    def at(self, slot: Slot) -> Any:
        if slot.dtype is None:
            return self.arrays[slot.position]
        if isinstance(scalars := self.scalars[slot.dtype], list):
            return scalars[slot.position]
        return jax.lax.index_in_dim(scalars, slot.position, keepdims=False)

    def apart(self) -> "Captured":
        """With each scalar an array. That is slower to pass, but equal layers compile only once."""
        return self._replace(scalars={dtype: [*x] for dtype, x in self.scalars.items()})


@dataclasses.dataclass
class Findings:
    """What a reader met that the form does not settle."""

    nested: bool = False  # a nested program of the user's, which JAX may have taken from a cache
    rules: bool = False  # a derivative rule of the user's
    opaque: list[Any] = dataclasses.field(default_factory=list)  # callbacks and the like
    arrays: list[Any] = dataclasses.field(default_factory=list)  # NumPy's, weakly
    loops: bool = False  # a while loop, which may have no reverse mode

    def add(self, other: "Findings") -> None:
        self.nested |= other.nested
        self.rules |= other.rules
        self.opaque += other.opaque
        self.arrays += other.arrays
        self.loops |= other.loops


_closed: weakref.WeakKeyDictionary[Any, tuple[Program, Findings]] = weakref.WeakKeyDictionary()


class Reader:
    """Finds the forms of jaxprs, and collects what they captured. Each array is kept once."""

    def __init__(self, captures: bool = True) -> None:
        self.captures, self.findings = captures, Findings()
        self._arrays: dict[int, tuple[int, Any]] = {}
        self._scalars: dict[str, list[Any]] = defaultdict(list)
        self._slots: dict[Hashable, list[Slot]] = defaultdict(list)

    @property
    def captured(self) -> Captured:
        """With copies of NumPy arrays, which their owner may change."""
        arrays = [x if isinstance(x, jax.Array) else np.array(x) for _, x in self._arrays.values()]
        return Captured(arrays, {name: np.array(x, name) for name, x in self._scalars.items()})

    def read(self, traced: Any) -> Program:
        jaxpr = getattr(traced, "jaxpr", traced)
        constants = tuple(map(self._array, getattr(traced, "consts", ())))
        names = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
        count, steps = len(names), []

        def operands(atoms: Sequence[Any], use: str = "") -> tuple[Operand, ...]:
            return tuple(
                self._scalar(x, use) if isinstance(x, core.Literal) else names[x] for x in atoms
            )

        for equation in jaxpr.eqns:
            steps.append(self._step(equation, operands(equation.invars, equation.primitive.name)))
            for var in equation.outvars:
                names[var], count = count, count + 1
        means = sum((s.name == "mean") + sum(body.means for body in s.bodies) for s in steps)
        inputs = tuple(var.aval for var in jaxpr.invars)
        return Program(constants, inputs, tuple(steps), operands(jaxpr.outvars), means)

    def _array(self, x: Any) -> Operand:
        if isinstance(x, np.ndarray):
            self.findings.arrays.append(weakref.ref(x))
        if not self.captures:
            return Constant(self._setting(x), Aside(x))
        return Slot(None, self._arrays.setdefault(id(x), (len(self._arrays), x))[0])

    def _scalar(self, literal: Any, use: str) -> Operand:
        value = np.asarray(literal.val, literal.aval.dtype)
        stays = value.ndim or value.dtype.kind in "bV" or (use == "pow" and value in _CHEAP_POWERS)
        if stays or not self.captures or (value.dtype.kind in "iu" and use.startswith(_INDEXING)):
            return Constant((literal.aval, value.tobytes()), Aside(literal.val))
        scalars = self._scalars[value.dtype.name]
        equal = self._slots[use, value.dtype, value.tobytes()]
        if len(equal) < _SLOTS_PER_NUMBER:
            equal.append(Slot(value.dtype.name, len(scalars)))
            scalars.append(value)
        return equal[-1]

    def _step(self, equation: Any, operands: tuple[Operand, ...]) -> Step:
        name, params = equation.primitive.name, equation.params
        self.findings.loops |= name == "while"
        if name in BODIES and (bodies := self._bodies(name, params)):
            rest = {key: x for key, x in params.items() if key not in BODIES[name]}
            if name == "scan":
                rest["counts"] = _scan_counts(equation)
            settings = self._settings({} if name == "jit" else rest)
            return Step(name, operands, settings, bodies, Aside(rest))
        if name in _RULES:
            name, params = self._rule(name, params)
        return Step(name, operands, self._settings(params), (), Aside(equation))

    def _bodies(self, name: str, params: dict[str, Any]) -> tuple[Program, ...]:
        """The programs of a step that has to be entered, to reach its numbers or its means."""
        nested = [x for key in BODIES[name] for x in _listed(params[key])]
        if params.get("branches_platforms") or params.get("differentiated"):
            return ()
        if self.captures and not (name == "jit" and _is_library(nested[0])):
            self.findings.nested = True
            bodies = tuple(map(self.read, nested))
        else:
            bodies = tuple(map(self._closed, nested))
            bodies = bodies if any(body.means for body in bodies) else ()
        # A mean in a loop of unknown length has no place to be reported in.
        return tuple(dataclasses.replace(x, means=0) for x in bodies) if name == "while" else bodies

    def _rule(self, name: str, params: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """A rule is Python code that has yet to run, so it is noted, and left out of the form."""
        primal, rule = params["call_jaxpr"], params.get("jvp_jaxpr_fun")
        source = primal.jaxpr.debug_info
        if (source.func_name, source.func_filename) == ("marked_mean", __file__):
            return "mean", {}
        if rule is None or not (_is_library(primal) and _is_library(rule)):
            self.findings.rules = True
        rules = [x.debug_info.func_src_info for x in params.values() if hasattr(x, "call_wrapped")]
        return name, {"call_jaxpr": primal, "rules": tuple(rules)}

    def _closed(self, traced: Any) -> Program:
        if traced not in _closed:
            reader = Reader(captures=False)
            _closed[traced] = reader.read(traced), reader.findings
            reader.findings.nested = False
        program, findings = _closed[traced]
        self.findings.add(findings)
        return program

    def _settings(self, params: dict[str, Any]) -> tuple[tuple[str, Hashable], ...]:
        return tuple((key, self._setting(x)) for key, x in params.items())

    def _setting(self, x: Any) -> Hashable:
        if x is None or isinstance(x, int | str | float | type | np.dtype):
            return x
        if isinstance(x, tuple | list):
            return tuple(map(self._setting, x))
        if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
            self.findings.nested |= bool(_file(x)) and not _file(x).startswith(_LIBRARIES)
            return self._closed(x)
        if trees.is_array(x) and not trees.is_traced(x):
            return digest(x)
        if callable(x) or type(x).__hash__ is object.__hash__ or not is_hashable(x):
            self.findings.opaque.append(x)
            return type(x).__name__
        return x


def digest(x: Any) -> Hashable:
    """What identifies a concrete array."""
    with jax.ensure_compile_time_eval():
        content = np.asarray(jax.random.key_data(x) if trees.is_key(x) else x)
    return x.dtype, x.shape, hashlib.blake2b(content.tobytes()).digest()


def is_hashable(x: Any) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True


def _listed(x: Any) -> Sequence[Any]:
    return x if isinstance(x, tuple) else [x]


def _file(traced: Any) -> str:
    return getattr(traced, "jaxpr", traced).debug_info.func_filename or ""


def _is_library(traced: Any) -> bool:
    """Whether code is JAX's or ours, and so reads nothing that a user can change."""
    return _file(traced).startswith(_LIBRARIES) and not _file(traced).startswith(_CONTROL_FLOW)


def _scan_counts(equation: Any) -> tuple[int, int]:
    """How many operands are constants, and how many are carried. The others have one more axis."""
    body = equation.params["jaxpr"].jaxpr
    whole, carried = (
        sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))
        for outer, inner in ((equation.invars, body.invars), (equation.outvars, body.outvars))
    )
    return whole - carried, carried
