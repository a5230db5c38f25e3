"""A link run on something that is made from each leaf: its factors, a projection, its norm."""

from collections.abc import Callable
from typing import Any

from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes.transforms.pacing import blank_output
from jaxopt_notes.transforms.rules import Role, Rule, made_of, without_names
from jaxopt_notes.transforms.scaling import identity
from jaxopt_notes.transforms.value import Link, piece, rule_of


@piece
def in_space(
    link: Link,
    into: Callable[[Any, Any], Any],
    back: Callable[[Any, Any], Any],
    basis: Link | None = None,
) -> Rule:
    """For each leaf x, output ``back(link(into(x, b)), b)``, with the link's state in that space.

    b is x itself, or what the link ``basis`` makes of it, such as a projection that is renewed now
    and then. ``into`` may return an array of any shape, or several. The link sees no parameters.

    >>> columns = jn.in_space(
    ...     jn.momentum(0.5), lambda g, _: g.mean(0), lambda m, g: jnp.broadcast_to(m, g.shape)
    ... )
    >>> g = jnp.array([[2.0, 0.0], [6.0, 4.0]])
    >>> print(columns.update(g, columns.init(g))[1]["inner"])
    [2. 1.]
    """
    inner, side = rule_of(link), rule_of(identity() if basis is None else basis)

    def init(params: Tree) -> dict[str, Any]:
        return {
            "basis": side.init(params),
            "inner": inner.init(each(into, params, blank_output(side, params))),
        }

    def update(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        bases, of_basis = side.update(updates, state["basis"], params, **extra)
        inputs = each(into, updates, bases)
        outputs, of_link = inner.update(inputs, state["inner"], None, **without_names(extra))
        return each(lambda _, y, b: back(y, b), updates, outputs, bases), {
            "basis": of_basis,
            "inner": of_link,
        }

    whole = made_of([inner, side], init, update)
    return whole._replace(
        role=whole.role | Role.TURNING,
        obstacle=lambda leaves: "",
        compressible=lambda state: side.compressible(state["basis"]),
    )
