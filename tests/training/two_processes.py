"""One of two processes that train together: ``python -m … port index directory``."""

import pickle
import sys
from pathlib import Path

import jax
from jax.experimental.multihost_utils import process_allgather

from tests.training import sharded


def main(port, index, directory):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.make_mesh((4,), ("data",))
    params = sharded.split_over(mesh, "data")
    first = sharded.train(params, 2, mesh=mesh, checkpoint=directory / "run")
    seen = []

    def stop_in_one_process(run):
        seen.append(int(run.epochs))
        return index == 1 and run.epochs == 4

    run = sharded.train(
        params, 9, mesh=mesh, checkpoint=directory / "run", callback=stop_in_one_process
    )
    assert (first.epochs, seen) == (2, [3, 4])
    assert run.params["w1"].sharding == params["w1"].sharding
    assert not run.params["w1"].is_fully_addressable
    found = process_allgather(run.params, tiled=True), run.history, sharded.largest(params, mesh)
    (directory / f"{index}.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
