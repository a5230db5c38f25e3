"""On a mesh, and across processes, results are those of one device."""

import pickle
import socket
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import jaxopt_notes as jn
from tests.curvature.network import DATA, exact_hessian, flat, loss
from tests.training.line import stream
from tests.training.sharded import START, largest, split_over, train


def grid(kind=AxisType.Explicit):
    return jax.make_mesh((2, 2), ("model", "data"), (kind, kind))


def assert_close(found, expected):
    chex.assert_trees_all_close(*jax.device_get((found, expected)), rtol=1e-4, atol=1e-5)


def shardings(tree):
    return {name: x.sharding.devices_indices_map(x.shape) for name, x in tree.items()}


def test_each_device_gets_its_share_of_a_batch():
    rows = []

    def spy(params, batch):
        jax.debug.inspect_array_sharding(
            batch[0], callback=lambda s: rows.append(s.shard_shape((16, 6)))
        )
        return loss(params, batch)

    data, mesh = (DATA[0][:48], DATA[1][:48]), jax.make_mesh((4,), ("x",))
    run = jn.fit(spy, START, jn.sgd(0.1), data, 2, 16, mesh=mesh)
    assert set(rows) == {(4, 6)}
    assert_close(run, jn.fit(loss, START, jn.sgd(0.1), data, 2, 16))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_split_parameters_stay_split(kind):
    params = split_over(grid(kind), "model")
    run = train(params, 4, mesh=grid(kind))
    assert_close(run, train(START, 4))
    assert shardings(run.params) == shardings(params)
    assert run.params["w1"].sharding.mesh == grid(kind)


def test_under_set_mesh_results_combine_with_the_users_arrays():
    with jax.set_mesh(grid()):
        params = split_over(grid(), "model")
        trained = train(params, 4, mesh=grid()).params
        product = jn.hessian(loss, params, DATA, 20, mesh=grid()) @ params
        total = jax.tree.map(lambda *leaves: sum(leaves), params, trained, product)
    expected = flat(START) + flat(train(START, 4).params) + exact_hessian(START) @ flat(START)
    assert_close(flat(jax.device_get(total)), expected)
    assert shardings(product) == shardings(params)


def test_the_optimizers_state_is_split_like_the_parameters():
    params = split_over(grid(), "model")
    state = jn.fit(loss, params, jn.adam(0.1), DATA, 1, None, mesh=grid()).optimizer_state
    specs = [x.sharding.spec for x in jax.tree.leaves(state) if x.shape == (6, 16)]
    assert specs == 2 * [PartitionSpec(None, "model")]


def test_a_stream_on_a_mesh():
    def run(params, mesh):
        return jn.fit(loss, params, jn.sgd(0.1), stream(DATA, 30), 2, mesh=mesh)

    assert_close(run(split_over(grid(), "model"), grid()), run(START, None))


def test_a_checkpoint_moves_between_a_mesh_and_one_device(tmp_path):
    params = split_over(grid(), "model")
    train(params, 1, mesh=grid(), checkpoint=tmp_path)
    train(START, 2, checkpoint=tmp_path)
    run = train(params, 4, mesh=grid(), checkpoint=tmp_path)
    assert_close(run, train(START, 4))
    assert shardings(run.params) == shardings(params)


def test_curvature_on_a_mesh():
    params, exact = split_over(grid(), "model"), exact_hessian(START)
    ends = np.linalg.eigvalsh(exact)[[0, -1]]
    point = jn.classify(loss, params, DATA, mesh=grid())
    assert_close(np.array([point.smallest, point.largest]), ends)
    moved = jn.escape(loss, params, DATA, mesh=grid())
    assert shardings(moved) == shardings(params)
    assert loss(jax.device_get(moved), DATA) < point.value


def test_parameters_on_another_mesh_are_refused():
    with pytest.raises(ValueError, match="'b1' is split over a mesh of shape"):
        train(split_over(grid(), "model"), 1, mesh=jax.make_mesh((4,), ("data",)))


def test_two_processes_train_resume_and_stop_together(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command, root = (
        [sys.executable, "-m", "tests.training.two_processes"],
        Path(__file__).parents[2],
    )
    both = [subprocess.Popen([*command, str(port), i, tmp_path], cwd=root) for i in "01"]
    try:
        assert [process.wait(150) for process in both] == [0, 0]
    finally:
        for process in both:
            process.kill()
    alone = train(START, 4)
    for index in "01":
        found = pickle.loads((tmp_path / f"{index}.pickle").read_bytes())
        assert_close(found, (alone.params, alone.history, largest(START)))
