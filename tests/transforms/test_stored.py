"""Optimizers and states that a release stored still open, and take the same next step."""

import functools
import io
import pickle
import re
import sys
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxopt_notes as jn
from jaxopt_notes.transforms.migration import Unpickler
from tests.fixtures.record_optimizers import START, by_path, stepped

ARCHIVE = zipfile.Path(Path(__file__).parents[1] / "fixtures/optimizers_1.zip")


@pytest.mark.parametrize("name", [x.stem for x in ARCHIVE.iterdir() if x.suffix == ".pickle"])
def test_a_pickled_optimizer_goes_on_from_its_stored_state(name):
    if name.startswith("code") and (ARCHIVE / "python").read_text() != sys.implementation.cache_tag:
        pytest.skip("bytecode of another Python")
    optimizer = pickle.loads((ARCHIVE / f"{name}.pickle").read_bytes())
    stored = np.load(io.BytesIO((ARCHIVE / f"{name}.npz").read_bytes()))
    if "0x" not in repr(optimizer):  # checkpoints hold the printed form
        assert repr(optimizer) == (ARCHIVE / f"{name}.txt").read_text()

    like = {"first": (START, optimizer.init(START)), "second": START}
    assert {*by_path(like)} == {*stored}
    found = jax.tree.map_with_path(
        lambda path, x: stored[jax.tree_util.keystr(path)].astype(x.dtype), like
    )
    params, _ = jax.jit(functools.partial(stepped, optimizer))(*found["first"])
    for key in START:
        np.testing.assert_allclose(params[key], found["second"][key], rtol=1e-3, atol=1e-5)


def test_a_key_that_an_earlier_jax_pickled_draws_the_same_noise():
    key, g = jax.random.key(7), np.zeros(3, "f")
    earlier = re.sub(rb"jax\._src\.random\.\w+", b"jax._src.prng", pickle.dumps(key, protocol=2))
    noises = (jn.add_noise(1.0, 0.5, x) for x in (key, Unpickler(io.BytesIO(earlier)).load()))
    np.testing.assert_array_equal(*(noise.update(g, noise.init(g))[0] for noise in noises))
