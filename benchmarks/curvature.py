"""Hessian analysis against SciPy's eigsh over a jitted product, PyHessian, matfree and JAX.

Eigenvalues are asked for to 1e-3, and each answer's error is printed beside its time.
The saddle verdict needs only a sign, so there eigsh gets the setting that finds a negative value in
the fewest products: at tol=1, and at a tolerance so loose that only hindsight could choose its ncv.
Arguments, if any, name the parts to run: large, dense, saddle, or a network for its spectrum.
"""

import contextlib
import functools
import resource
import sys
import warnings

import jax
import numpy as np
import pyhessian
import torch
from jax.flatten_util import ravel_pytree
from matfree import decomp
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh

import jaxopt_notes as jn
from benchmarks import networks, problems
from benchmarks.timing import Answering, cold_race, duration, megabytes, race, row, seconds, table
from jaxopt_notes._core import xla_cpu

TOLERANCE = 1e-3
STEPS, PROBES = 64, 2
# With a huge tolerance, eigsh returns the Ritz value of its first ncv products.
SIGN_TOLERANCES, SIGN_BASES = (1.0, 1e9), (*range(2, 21), 30, 40, 60)

# PyHessian's density calls torch.eig, which torch has removed.
torch.eig = lambda matrix, eigenvectors: (
    torch.view_as_real((pair := torch.linalg.eig(matrix))[0]),
    pair[1].real,
)
warnings.filterwarnings("ignore", "Using backward")


class Peers:
    """What the other libraries need for one network."""

    def __init__(self, name, loss, params, data):
        self.x, unravel = ravel_pytree(params)
        self.data, self.products = data, 0

        @jax.jit
        def product(v, x, data):
            return jax.jvp(jax.grad(lambda x: loss(unravel(x), data)), (x,), (v,))[1]

        @jax.jit
        @xla_cpu.with_fast_convolutions  # as ours are; they would be slow in matfree's loop
        def tridiagonals(starts, x, data):
            lanczos = decomp.tridiag_sym(STEPS, reortho="none")
            return jax.lax.map(lambda start: lanczos(product, start, x, data).J_small, starts)

        self.product, self.tridiagonals = product, tridiagonals
        batch = torch.tensor(np.array(data[0])), torch.tensor(np.array(data[1])).long()
        twin, criterion = networks.TorchTwin(name, params), torch.nn.CrossEntropyLoss()
        self.pyhessian = functools.partial(pyhessian.hessian, twin, criterion, batch, cuda=False)

    def eigsh(self, k, which, tol=TOLERANCE, **options):
        def matvec(v):
            self.products += 1
            return np.array(self.product(v, self.x, self.data))

        operator = LinearOperator((self.x.size,) * 2, matvec, dtype=np.float32)
        return eigsh(operator, k, which=which, tol=tol, rng=0, **options)[0]

    def quickest_sign(self, tol):
        """The ncv with which eigsh finds a negative value in the fewest products, and those."""
        best, fewest = None, 1000
        for ncv in SIGN_BASES:
            if ncv >= fewest:
                break
            self.products = 0
            with contextlib.suppress(ArpackNoConvergence):
                value = self.eigsh(1, "SA", tol, ncv=ncv, maxiter=fewest)[0]
                if value < 0 and self.products < fewest:
                    best, fewest = ncv, self.products
        return best, fewest

    def matfree_density(self):
        starts = jax.random.rademacher(jax.random.key(0), (PROBES, self.x.size), np.float32)
        return np.linalg.eigh(self.tridiagonals(starts, self.x, self.data))


def compare(network, task, runs, exact=None):
    """One row for each contender. The first is ours."""
    timed = [*map(Answering, runs.values())]
    cold, warm = cold_race(*timed, rounds=1), race(*timed, rounds=2, warm_up=1)
    for name, run, warm_time, cold_time in zip(runs, timed, warm, cold, strict=True):
        error = (
            "" if exact is None else f"{abs(np.sort(run.answer) / np.sort(exact) - 1).max():.0e}"
        )
        times = duration(warm_time), f"{warm_time / warm[0]:.1f}×", duration(cold_time)
        row(network, task, name, *times, f"{cold_time / cold[0]:.1f}×", error)


def spectrum(name):
    job = networks.trained(name)
    H, peers = jn.hessian(*job), Peers(name, *job)
    label = f"{name}, {H.shape[0]:,}"

    def ours(k, which, tolerance=TOLERANCE):
        pairs = H.eigenpairs(k, which, tolerance=tolerance)
        assert pairs.converged
        return pairs.values

    largest = {
        "ours": lambda: ours(10, "largest"),
        "eigsh": lambda: peers.eigsh(10, "LA"),
        "PyHessian": lambda: peers.pyhessian().eigenvalues(tol=TOLERANCE, top_n=10)[0],
    }
    compare(label, "ten largest", largest, ours(10, "largest", 1e-5))
    smallest = {
        "ours": lambda: ours(1, "smallest"),
        "eigsh": lambda: peers.eigsh(1, "SA"),
        "eigsh, ncv=60": lambda: peers.eigsh(1, "SA", ncv=60),
    }
    compare(label, "smallest", smallest, ours(1, "smallest", 1e-5))
    density = {
        "ours": lambda: H.density(STEPS, PROBES),
        "matfree": peers.matfree_density,
        "PyHessian": lambda: peers.pyhessian().density(STEPS, PROBES),
    }
    compare(label, "density", density)


def saddle(name):
    job = networks.trained(name)
    peers = Peers(name, *job)

    def ours():
        assert jn.classify(*job, gradient_tolerance=1e9).kind == jn.Kind.SADDLE

    def peer(tol, ncv):
        assert peers.eigsh(1, "SA", tol, ncv=ncv)[0] < 0

    runs = {"ours": ours}
    for tol in SIGN_TOLERANCES:
        ncv, products = peers.quickest_sign(tol)
        runs[f"eigsh, {tol=:g}, {ncv=}, {products} products"] = functools.partial(peer, tol, ncv)
    compare(f"{name}, {peers.x.size:,}", "saddle verdict", runs)


def dense():
    loss = problems.classifier_loss(problems.mlp_logits)
    params, data = problems.mlp(64, 32, 10), jax.device_put(problems.digits())
    x, unravel = ravel_pytree(params)
    H, peer = jn.hessian(loss, params, data), jax.jit(jax.hessian(lambda x, d: loss(unravel(x), d)))
    compare("MLP, 2,410", "dense", {"ours": H.dense, "jax.hessian": lambda: peer(x, data)})
    for name, lowered in (
        ("ours", jax.jit(jn.Curvature.dense).lower(H)),
        ("JAX", peer.lower(x, data)),
    ):
        memory = lowered.compile().memory_analysis()
        size = megabytes(memory.temp_size_in_bytes + memory.output_size_in_bytes)
        row("MLP, 2,410", "dense, memory", name, size, "", "", "", "")


def large():
    """First in the process, so that the peak memory is its own."""
    loss, params = problems.classifier_loss(problems.mlp_logits), problems.mlp(64, 3200, 3200, 10)
    data = tuple(x[:512] for x in problems.digits())
    run = Answering(lambda: jn.classify(loss, params, data, gradient_tolerance=1e9))
    time = seconds(run)
    peak = megabytes(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    print(f"\n10M parameters: {run.answer.kind.name} in {duration(time)}, peak memory {peak}")


def main(parts):
    if "large" in parts:
        large()
    table("Curvature", "Network", "Task", "Library", "Warm", "÷ ours", "Cold", "÷ ours", "Error")
    for part in parts:
        if part in networks.NETWORKS:
            spectrum(part)
    if "saddle" in parts:
        for name in networks.NETWORKS:
            saddle(name)
    if "dense" in parts:
        dense()


if __name__ == "__main__":
    main(sys.argv[1:] or ["large", *networks.NETWORKS, "saddle", "dense"])
