"""Opening pickled optimizers that name a module by the place where a release had it."""

import pickle
import sys
from typing import Any

_MOVED = {
    "_checks": "_core.checks",
    "_compile": "_core.compilation",
    "_groups": "_core.groups",
    "_select": "_core.select",
    "_tree": "_core.trees",
    "solvers.directions": "solvers.methods.directions",
    "solvers.line_search": "solvers.methods.line_search",
    "solvers.proximal_gradient": "solvers.methods.proximal_gradient",
    "solvers.trust_region": "solvers.methods.trust_region",
}
# A pickled random key names JAX's own modules, which moved after JAX 0.10.0.
_HOMES_OF_KEYS = "jax._src.prng", "jax._src.random.prng", "jax._src.random.threefry2x32"


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package, _, inner = module.partition(".")
        if package == "jaxopt_notes" and inner in _MOVED:
            module = f"{package}.{_MOVED[inner]}"
        if (inner, name) == ("transforms.scaling", "add_noise"):
            module = f"{package}.transforms.noise"
        if module in _HOMES_OF_KEYS:
            module = next((x for x in _HOMES_OF_KEYS if hasattr(sys.modules.get(x), name)), module)
        return super().find_class(module, name)
