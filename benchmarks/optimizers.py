"""Each recipe against optax's: a donated step, the time to compile it, and its memory.

Arguments, if any, name the recipes to run.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_notes as jn
from benchmarks.timing import cold_race, megabytes, race, row, table, versus

RECIPES = {
    "sgd": {"momentum": 0.9},
    "adagrad": {},
    "adadelta": {},
    "rmsprop": {},
    "adam": {},
    "adamw": {},
    "adamax": {},
    "nadam": {},
    "amsgrad": {},
    "radam": {},
    "adabelief": {},
    "yogi": {},
    "lion": {},
    "nadamw": {},
    "adan": {},
    "adafactor": {},
    "lamb": {},
    "lars": {},
    "novograd": {},
    "ademamix": {},
    "adopt": {},
    "prodigy": {},
}
BLOCK = [(384, 1152), (1152,), (384, 384), (384, 1536), (1536,), (1536, 384), *[(384,)] * 6]
TREES = {
    "400 small leaves": [(32, 32), (32,), (16, 16), (64,)] * 100,
    "Transformer, 12M numbers": [(4096, 384), *BLOCK * 6],
    "25M numbers in 4 leaves": [(2500, 2500)] * 4,
}


def random_tree(shapes, seed):
    rng = np.random.default_rng(seed)
    return {f"leaf{i}": jnp.array(rng.standard_normal(s, "f")) for i, s in enumerate(shapes)}


class Stepper:
    """An optimizer with parameters and state of its own."""

    def __init__(self, optimizer, params, grads):
        self.optimizer, self.grads = optimizer, grads
        self.library = jn if isinstance(optimizer, jn.Transformation) else optax
        self.carry = jax.tree.map(jnp.copy, params), self.optimizer.init(params)

    def _step(self, carry, grads):
        params, state = carry
        updates, state = self.optimizer.update(grads, state, params)
        return self.library.apply_updates(params, updates), state

    def compile(self):
        self.jitted = jax.jit(self._step, donate_argnums=0)
        self.program = self.jitted.lower(self.carry, self.grads).compile()

    def step(self):
        self.carry = self.program(self.carry, self.grads)
        return self.carry

    def eager_step(self):
        self.carry = self._step(self.carry, self.grads)
        return self.carry

    def state_bytes(self):
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.carry[1]))

    def memory(self):
        return megabytes(self.state_bytes() + self.program.memory_analysis().temp_size_in_bytes)


def both(name, params, grads):
    """Our recipe and optax's."""
    libraries = jn, optax if hasattr(optax, name) else optax.contrib
    recipes = (getattr(library, name)(1e-3, **RECIPES[name]) for library in libraries)
    return [Stepper(recipe, params, grads) for recipe in recipes]


def main(names):
    for title, shapes in TREES.items():
        params, grads = random_tree(shapes, 0), random_tree(shapes, 1)
        columns = ("optax", "speed-up")
        table(title, "Recipe", "Step", *columns, "Compile", *columns, "State + temporary", "optax")
        for name in names:
            ours, peer = both(name, params, grads)
            compiles = cold_race(ours.compile, peer.compile, rounds=1)
            steps = race(ours.step, peer.step, rounds=11)
            row(name, *versus(*steps), *versus(*compiles), ours.memory(), peer.memory())

    table("Adam without jit", "Tree", "Step", "optax", "speed-up", "First", "optax", "speed-up")
    for title, shapes in {"4 small leaves": [(64, 32), (32,), (32, 10), (10,)], **TREES}.items():
        trees = random_tree(shapes, 0), random_tree(shapes, 1)
        steps = [stepper.eager_step for stepper in both("adam", *trees)]
        row(title, *versus(*race(*steps)), *versus(*cold_race(*steps, rounds=1)))


if __name__ == "__main__":
    main(sys.argv[1:] or RECIPES)
