"""Hessian analysis of pretrained models: its memory, and the top five against PyHessian's.

Each measurement has a process of its own. Memory is the process's peak over the parameters' bytes,
less what one plain product takes beside its input and its output.
Arguments, if any, name the models.
"""

import ctypes
import multiprocessing
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
import optax

import jaxopt_notes as jn
from benchmarks import bert, resnet
from benchmarks.timing import Answering, duration, memory, row, seconds, table
from examples import gpt2

cross_entropy = optax.softmax_cross_entropy_with_integer_labels
HEAD = np.random.default_rng(0).standard_normal((bert.WIDTH, 2), "f") / bert.WIDTH**0.5
TOKENS = np.int32(
    [[464, 2746, 318, 8776, 319, 257, 1402, 900, 286, 2420, 290, 788, 6789, 319, 649, 1366, 13]]
)


def in_jax(name):
    """The loss, the parameters and the data."""
    if name == "ResNet-18":
        weights, statistics = jax.device_put(resnet.load())
        return (
            lambda w, b: cross_entropy(resnet.in_jax(w, statistics, b[0]), b[1]).mean(),
            weights,
            resnet.crops(4),
        )
    if name == "MiniLM":
        return (
            lambda w, b: bert.loss({"base": w, "head": HEAD}, b),
            bert.load()["base"],
            bert.sentences(4, 16),
        )
    return (
        lambda w, b: cross_entropy(gpt2.logits(w, b[0]), b[1]).mean(),
        gpt2.load()[0],
        (TOKENS[:, :-1], TOKENS[:, 1:]),
    )


def in_torch(name):
    """A module that gives a row of logits for each label, and the data."""
    import torch
    import transformers

    model = torch.nn.Module()
    if name == "ResNet-18":
        weights, statistics = jax.tree.map(torch.tensor, resnet.load())
        model.weights = torch.nn.ParameterList(weights.values())
        model.forward = lambda x: resnet.in_torch(
            dict(zip(weights, model.weights, strict=True)), statistics, x
        )
        return model, resnet.crops(4)
    options = {"attn_implementation": "eager"}  # the others have no second derivative
    if name == "MiniLM":
        model.base = transformers.AutoModel.from_pretrained(
            bert.NAME, add_pooling_layer=False, **options
        )
        model.forward = lambda x: model.base(x)[0].mean(1) @ torch.tensor(HEAD)
        return model, bert.sentences(4, 16)
    model.base = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", **options
    )
    model.forward = lambda x: model.base(x).logits[0]
    return model, (TOKENS[:, :-1], TOKENS[0, 1:])


def peak_of(run):
    """Of a call that has been compiled, beyond what the process holds before it."""
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(-3, 2**16)  # give large blocks back to the system at once
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, found = memory("VmRSS"), jax.block_until_ready(run())
    return memory("VmHWM") - before, found


def memories(name):
    job = in_jax(name)
    H, size = jn.hessian(*job), sum(x.nbytes for x in jax.tree.leaves(job[1]))
    product = jax.jit(lambda w, v: jax.jvp(jax.grad(lambda w: job[0](w, job[2])), (w,), (v,))[1])
    jax.block_until_ready(product(job[1], job[1]))  # this and the next three calls compile
    H.eigenpairs(2, max_products=2)
    H.density(2, 1)
    jn.classify(*job, max_products=2, gradient_tolerance=0)
    activations = peak_of(lambda: product(job[1], job[1]))[0] - size
    calls = {
        "top": lambda: H.eigenpairs(1),
        "smallest": lambda: H.eigenpairs(1, "smallest"),
        "verdict": lambda: jn.classify(*job),
        "density, 16 × 1": lambda: H.density(16, 1),
    }
    for task, call in calls.items():
        began = time.perf_counter()
        peak, found = peak_of(call)
        answer = " ".join(repr(found).partition("Next")[0].split())
        row(
            name,
            task,
            f"{(peak - activations) / size:.1f}×",
            duration(time.perf_counter() - began),
            answer,
        )
        del found


def ours(name):
    """The values' error is about the square of the residuals'."""
    job = in_jax(name)
    run = Answering(lambda: jn.hessian(*job).eigenpairs(5, "magnitude", tolerance=0.03).values)
    return seconds(run), seconds(run), np.asarray(run.answer)


def reference(name):
    return np.asarray(jn.hessian(*in_jax(name)).eigenpairs(5, "magnitude").values)


def pyhessian_at(name, tolerance):
    import pyhessian
    import torch

    warnings.filterwarnings("ignore", "Using backward")
    torch.manual_seed(0)
    model, (x, y) = in_torch(name)
    data, began = (torch.tensor(x), torch.tensor(y).long()), time.perf_counter()
    H = pyhessian.hessian(model, torch.nn.CrossEntropyLoss(), data, cuda=False)
    values = H.eigenvalues(1000, tolerance, top_n=5)[0]
    return time.perf_counter() - began, np.array(values)


def apart(fn, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def top_five(name):
    """PyHessian gets the loosest of four tolerances with which it is right to 1%, or the last."""
    exact = apart(reference, name)

    def error(values):
        return abs(np.sort(values) / np.sort(exact) - 1).max()

    cold, warm, values = apart(ours, name)
    for tolerance in 1e-2, 1e-3, 1e-4, 1e-5:
        peer, theirs = apart(pyhessian_at, name, tolerance)
        if error(theirs) < 0.01:
            break
    ratios = (f"{duration(x)}, {peer / x:.1f}×" for x in (cold, warm))
    row(
        name,
        *ratios,
        f"{error(values):.0e}",
        duration(peer),
        f"{tolerance:g}",
        f"{error(theirs):.0e}",
    )


if __name__ == "__main__":
    names = sys.argv[1:] or ["ResNet-18", "MiniLM", "distilgpt2"]
    table("With default settings", "Model", "Task", "Memory", "Time", "Answer")
    for name in names:
        apart(memories, name)
    table(
        "The five largest in magnitude",
        "Model",
        "Cold",
        "Warm",
        "Error",
        "PyHessian",
        "tol",
        "Error",
    )
    for name in names:
        top_five(name)
