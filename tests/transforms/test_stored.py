"""Optimizers and states that a release stored still open, and take the same next step."""

import functools
import io
import pickle
import sys
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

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
