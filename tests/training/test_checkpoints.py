import dataclasses
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import chex
import jax
import numpy as np
import optax
import orbax.checkpoint
import pytest

import jaxopt_notes as jn
from tests.training import stored_runs
from tests.training.line import START, TRAIN, VALIDATION, loss, resumable, stream

KILLED_WHILE_WRITING = """
import os, signal, sys
import conftest; conftest.compile_quickly()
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


def test_a_state_with_a_random_key_resumes(tmp_path):
    def noisy(model):
        key, now = jax.random.split(model.state)
        return (model.params - jax.random.normal(now)) ** 2, key

    def train(steps, **options):
        return jn.fit(
            noisy, jn.Stateful(0.0, jax.random.key(1)), jn.sgd(0.1), steps=steps, **options
        )

    train(2, checkpoint=tmp_path)
    assert train(5, checkpoint=tmp_path).params.params == train(5).params.params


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
        ({"data": (TRAIN[0], np.r_[0, TRAIN[1][1:]].astype("f"))}, "another data set: its content"),
        ({"validation": (VALIDATION[0], -VALIDATION[1])}, "another validation set: its content"),
        ({"params": START | {"b": 1.0}}, "another start"),
        ({"loss": loss}, "another loss: its traced form"),
        ({"seed": 1}, "seed is"),
        ({"epochs": 3}, "reached epoch 4, but epochs is 3"),
    ],
)
def test_another_run_is_refused_by_name_and_overwrites_nothing(saved, change, message):
    before = contents(saved)
    with pytest.raises(ValueError, match=message):
        resumable(checkpoint=saved, **change)
    assert contents(saved) == before


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (optax.adam(0.1), optax.nadam(0.1)),
        (optax.lbfgs(0.1), optax.lbfgs(0.2)),
        *(
            [make(optax.cosine_decay_schedule(0.1, length)) for length in (10_000, 10_001)]
            for make in (optax.adam, jn.adam)
        ),
    ],
)
def test_optimizers_with_the_same_state_are_told_apart(first, second, tmp_path):
    for epochs in 1, 2:
        jn.fit(abs, 1.0, first, epochs=epochs, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="another optimizer or schedule"):
        jn.fit(abs, 1.0, second, epochs=3, checkpoint=tmp_path)


def test_another_loss_on_a_stream_is_refused(tmp_path):
    def train(scale, size):
        return jn.fit(
            lambda *x: scale * loss(*x),
            START,
            jn.sgd(0.1),
            stream(TRAIN, size),
            1,
            checkpoint=tmp_path,
        )

    chex.assert_trees_all_equal(train(0.5, 10), train(0.5, 20))  # the stream is not compared
    with pytest.raises(ValueError, match="another loss: a number in it differs"):
        train(0.25, 10)


def test_a_run_may_start_from_its_own_result(saved):
    params = jn.load(saved, like=START).params
    for _ in range(2):
        chex.assert_trees_all_equal(resumable(params=params, checkpoint=saved), resumable())


def test_a_changed_run_keeps_the_weights_and_the_state_and_forgets_the_best(tmp_path):
    def train(rate, epochs, offset, params=START, **options):
        options |= {"validation": (VALIDATION[0], VALIDATION[1] + offset), "patience": 9}
        return jn.fit(loss, params, jn.adam(rate), TRAIN, epochs, None, **options)

    first = train(0.1, 3, 0, checkpoint=tmp_path)
    run = train(0.02, 5, 9, checkpoint=tmp_path, resume="changed")
    expected = train(0.02, 2, 9, first.params, optimizer_state=first.optimizer_state)
    chex.assert_trees_all_close(run.params, expected.params)
    assert run.validation_loss == expected.validation_loss > first.validation_loss
    chex.assert_trees_all_equal(train(0.02, 5, 9, checkpoint=tmp_path), run)


def without_state(run):
    return dataclasses.replace(run, optimizer_state=None)


@pytest.mark.parametrize("name", ["half", "stateful", "average", "frozen"])
def test_load_gives_the_run_that_fit_returned(name, tmp_path):
    run = stored_runs.train(name, checkpoint=tmp_path)
    loaded = jn.load(tmp_path, like=stored_runs.RUNS[name].get("params", START))
    chex.assert_trees_all_equal(without_state(loaded), without_state(run))
    chex.assert_trees_all_equal_dtypes(loaded.params, run.params)
    further = (stored_runs.train(name, optimizer_state=x.optimizer_state) for x in (run, loaded))
    chex.assert_trees_all_equal(*further)


def test_load_without_like_names_the_leaves_and_without_a_save_makes_nothing(saved):
    chex.assert_trees_all_equal(jn.load(saved).params, resumable(epochs=4).params)
    with pytest.raises(FileNotFoundError, match="saved nothing"):
        jn.load(saved / "nowhere")
    assert not (saved / "nowhere").exists()


def test_only_the_runs_own_old_saves_are_deleted(tmp_path):
    (tmp_path / "save_1").mkdir()
    for name in "save_1/weights.txt", "save_3", "save_best":
        (tmp_path / name).write_text("mine")
    mine = contents(tmp_path)
    resumable(checkpoint=tmp_path, checkpoint_every=1, epochs=4)
    chex.assert_trees_all_equal(resumable(checkpoint=tmp_path, checkpoint_every=1), resumable())
    assert mine.items() <= contents(tmp_path).items()
    assert len([*tmp_path.glob("save_*/arrays")]) == 2


def test_a_directory_serves_one_run_at_a_time(tmp_path):
    with pytest.raises(RuntimeError, match="another run is saving"):
        resumable(checkpoint=tmp_path, callback=lambda _: resumable(checkpoint=tmp_path))
    assert jn.load(tmp_path).epochs == 1  # saved before the exception left fit
    chex.assert_trees_all_equal(resumable(checkpoint=tmp_path), resumable())


def test_a_call_that_fails_before_any_step_leaves_no_save(tmp_path):
    def broken():
        yield TRAIN
        raise OSError("no second batch")

    with pytest.raises(OSError, match="second batch"):
        resumable(data=broken, accumulate=2, checkpoint=tmp_path)
    assert resumable(checkpoint=tmp_path).success


def test_a_failed_save_leaves_the_run_on_its_exception(tmp_path, monkeypatch):
    def no_room(*_, **__):
        raise OSError("no space left on device")

    monkeypatch.setattr(orbax.checkpoint.CheckpointManager, "save", no_room)
    with pytest.raises(OSError, match="no space") as caught:
        resumable(checkpoint=tmp_path, checkpoint_every=3)
    chex.assert_trees_all_equal(caught.value.run.params, resumable(epochs=3).params)


def test_a_url_reaches_orbax_as_it_is(tmp_path, monkeypatch):
    urls, manager = [], orbax.checkpoint.CheckpointManager

    def in_a_mock_bucket(directory, **options):
        urls.append(directory)
        return manager(tmp_path / "bucket", **options)

    monkeypatch.setattr(orbax.checkpoint, "CheckpointManager", in_a_mock_bucket)
    monkeypatch.chdir(tmp_path)
    url = "gs://bucket/run"
    resumable(epochs=4, checkpoint=url)
    assert jn.load(url).epochs == 4
    with pytest.raises(RuntimeError, match="another run is saving"):
        resumable(checkpoint=url, callback=lambda _: resumable(checkpoint=url))
    assert ({*urls}, os.listdir()) == ({url}, ["bucket"])


LONG_RUN = """
import sys
import conftest; conftest.compile_quickly()
from tests.training.line import resumable

def report(run):
    print(flush=True)

resumable(checkpoint=sys.argv[1], checkpoint_every=int(sys.argv[2]), callback=report, **{LONG})
"""
LONG = {"epochs": None, "steps": 30_000, "every": 7, "patience": 9999}


def test_a_run_killed_at_random_moments_resumes_bit_for_bit(tmp_path):
    rng, reached = random.Random(0), []
    for number, every in (signal.SIGKILL, 1), (signal.SIGTERM, 9999), (signal.SIGKILL, 1):
        command = [sys.executable, "-c", LONG_RUN.format(LONG=LONG), tmp_path, str(every)]
        with subprocess.Popen(
            command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE
        ) as run:
            for _ in range(4):
                run.stdout.readline()
            time.sleep(rng.uniform(0, 0.2))
            run.send_signal(number)
            assert run.wait(60) == -number
        reached.append(int(jn.load(tmp_path).steps))
    assert 0 < reached[0] < reached[1] < reached[2]
    chex.assert_trees_all_equal(resumable(checkpoint=tmp_path, **LONG), resumable(**LONG))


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
    about.write_text(json.dumps({"format": 3}))
    with pytest.raises(ValueError, match="has format 3, but this version reads up to format 2"):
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


FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    shutil.unpack_archive(FIXTURES / "checkpoint_1.zip", tmp_path)
    with pytest.raises(ValueError, match="another model, loss or data set"):
        resumable(checkpoint=tmp_path, data=(TRAIN[0], -TRAIN[1]))
    seen = []
    run = resumable(checkpoint=tmp_path, callback=lambda run: seen.append(run.epochs))
    assert seen == [5, 6, 7, 8]
    chex.assert_trees_all_close(run, resumable(), rtol=1e-4)


def test_a_format_1_state_with_memories_that_are_no_longer_rounded_resumes(tmp_path):
    shutil.unpack_archive(FIXTURES / "runs_1.zip", tmp_path)
    run, whole = (
        stored_runs.train("compressed", checkpoint=x) for x in (tmp_path / "compressed", None)
    )
    assert not np.array_equal(run.params["w"], whole.params["w"])  # it began with more rounding
    chex.assert_trees_all_close(run.params, whole.params, atol=2**-8)
    with pytest.raises(ValueError, match="another optimizer"):
        stored_runs.train("compressed", checkpoint=tmp_path / "compressed", optimizer=jn.sgd(0.1))


@pytest.mark.parametrize("name", [name for name in stored_runs.RUNS if name != "compressed"])
def test_each_kind_of_run_in_format_1_loads_and_resumes(name, tmp_path):
    shutil.unpack_archive(FIXTURES / "runs_1.zip", tmp_path)
    loaded = jn.load(tmp_path / name, like=stored_runs.RUNS[name].get("params", START))
    begun = stored_runs.begin(name, tmp_path / "today")
    chex.assert_trees_all_close(*(x.params for x in (loaded, begun)), rtol=1e-4, atol=1e-6)
    whole = without_state(stored_runs.train(name))
    for _ in range(2):  # the second time from today's format
        run = without_state(stored_runs.train(name, checkpoint=tmp_path / name))
        found, expected = jax.tree.map(lambda x: np.asarray(x, float), (run, whole))
        if name == "frozen":  # the stored norms include the frozen leaf's gradient
            found.history.gradient_norm[:3] = expected.history.gradient_norm[:3]
        chex.assert_trees_all_close(found, expected, rtol=1e-3, atol=1e-4)
