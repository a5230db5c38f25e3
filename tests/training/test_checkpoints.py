import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import chex
import numpy as np
import optax
import pytest

import jaxopt_notes as jn
from tests.training.line import START, TRAIN, loss, resumable, stream

KILLED_WHILE_WRITING = """
import os, signal, sys
import conftest
from tests.training.line import resumable

def kill_before_the_third_save_is_complete(event, args):
    if event == "os.rename" and str(args[1]).endswith("save_3"):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_before_the_third_save_is_complete)
resumable(checkpoint=sys.argv[1], checkpoint_every=1)
"""


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    resumable(epochs=4, checkpoint=directory, checkpoint_every=2)
    return directory


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my run, é")


def test_a_run_goes_on_from_its_checkpoint_bit_for_bit(saved):
    seen = []
    run = resumable(checkpoint=saved, callback=lambda run: seen.append(run.epochs))
    assert seen == [5, 6, 7, 8]
    chex.assert_trees_all_equal(run, resumable(), resumable(checkpoint=str(saved)))


def test_a_run_killed_while_writing_resumes_bit_for_bit(tmp_path):
    command = [sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path]
    killed = subprocess.run(command, cwd=Path(__file__).parents[2], timeout=120)
    assert killed.returncode == -signal.SIGKILL
    assert list(tmp_path.glob("save_3?*"))
    seen = []
    run = resumable(checkpoint=tmp_path, callback=lambda run: seen.append(run.epochs))
    assert seen[0] == 3
    chex.assert_trees_all_equal(run, resumable())


def test_a_stream_resumes_in_the_middle_of_an_epoch(tmp_path):
    def interrupted(epoch):
        for index, batch in enumerate(stream(TRAIN, 10)()):
            if (epoch, index) == (1, 3):
                raise KeyboardInterrupt
            yield batch

    def train(data, **options):
        return jn.fit(loss, START, jn.adam(0.1), data, 3, **options)

    run = train(interrupted, checkpoint=tmp_path)
    assert (run.status, run.steps) == (jn.Status.INTERRUPTED, 8)
    chex.assert_trees_all_equal(
        train(stream(TRAIN, 10), checkpoint=tmp_path), train(stream(TRAIN, 10))
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"params": START | {"b": np.zeros(1)}}, r"another model: 'b' is float32\[\] there"),
        ({"optimizer": jn.sgd(0.05)}, "another optimizer: its recipe"),
        ({"optimizer": jn.adam(0.01)}, r"another optimizer.*0\.05.*0\.01"),
        ({"data": (TRAIN[0], -TRAIN[1])}, "another model, loss or data set"),
        ({"seed": 1}, "seed is"),
        ({"epochs": 3}, "reached epoch 4, but epochs is 3"),
    ],
)
def test_another_run_is_refused_by_name_and_overwrites_nothing(saved, change, message):
    before = contents(saved)
    with pytest.raises(ValueError, match=message):
        resumable(checkpoint=saved, **change)
    assert contents(saved) == before


def test_optax_optimizers_with_the_same_state_are_told_apart(tmp_path):
    jn.fit(abs, 1.0, optax.adam(0.1), epochs=1, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="another optimizer or schedule"):
        jn.fit(abs, 1.0, optax.nadam(0.1), epochs=2, checkpoint=tmp_path)


@pytest.mark.parametrize("part", ["run", "arrays"])
def test_a_truncated_save_is_named_and_the_one_before_still_works(saved, part):
    for path, content in contents(saved / "save_2" / part).items():
        path.write_bytes(content[: len(content) // 2])
    with pytest.raises(ValueError, match="save_2 is damaged"):
        resumable(checkpoint=saved)
    shutil.rmtree(saved / "save_2")
    chex.assert_trees_all_equal(resumable(checkpoint=saved), resumable())


def test_newer_and_foreign_files_are_refused(saved):
    about = saved / "save_2/run/metadata"
    about.write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="has format 2, but this version reads format 1"):
        resumable(checkpoint=saved)
    with pytest.raises(NotADirectoryError, match="is a file"):
        resumable(checkpoint=about)
    shutil.rmtree(about.parent)
    with pytest.raises(ValueError, match="was not written by fit"):
        resumable(checkpoint=saved)


def test_without_orbax_the_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(ModuleNotFoundError, match="'checkpoints' extra"):
        resumable(checkpoint=tmp_path)


def test_a_checkpoint_stored_by_an_earlier_version_resumes(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/checkpoint_1.zip", tmp_path)
    seen = []
    run = resumable(checkpoint=tmp_path, callback=lambda run: seen.append(run.epochs))
    assert seen == [5, 6, 7, 8]
    chex.assert_trees_all_close(run, resumable(), rtol=1e-4)
