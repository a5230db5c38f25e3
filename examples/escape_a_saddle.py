"""Train a network that starts on a saddle, find that out from its Hessian, and leave."""

import sys

import jax.numpy as jnp
import numpy as np
from matplotlib import pyplot
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxopt_notes as jn

images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(images / 16, labels, stratify=labels, random_state=0)


def logits(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]


def loss(params, batch):
    return jn.losses.cross_entropy(logits(params, batch[0]), batch[1])


adam = jn.chain(
    jn.ratio(
        jn.chain(jn.momentum(0.9), jn.bias_correction(0.9)),
        jn.chain(jn.mean_square(0.999), jn.bias_correction(0.999), jn.root(eps=1e-8)),
    ),
    jn.learning_rate(3e-3),
)
print(f"1. Adam, built from pieces\n\n{adam}")

print("\n2. A network started at zero stalls\n")
shapes = {"w1": (64, 32), "b1": 32, "w2": (32, 10), "b2": 10}
zeros = {name: jnp.zeros(shape) for name, shape in shapes.items()}
stalled = jn.fit(loss, zeros, adam, (x, y), epochs=150, batch_size=None, progress=False)
print(stalled)

print("\n3. The Hessian says why\n")
print(jn.classify(loss, stalled.params, (x, y)))

print("\n4. Escape along negative curvature, and train on\n")
params = jn.escape(loss, stalled.params, (x, y))
print(f"The escape lowers the loss to {loss(params, (x, y)):.4f}.", flush=True)
run = jn.fit(loss, params, adam, (x, y), epochs=150, batch_size=32, progress=True)
print(run)
print(f"Held-out accuracy: {np.mean(logits(run.params, x_test).argmax(-1) == y_test):.1%}")

figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
left.plot(np.concatenate([stalled.history.train_loss, run.history.train_loss]))
left.axvline(stalled.epochs, color="tab:red", linestyle=":", label="escape")
left.set(title="Training", xlabel="epoch", ylabel="loss")
left.legend()
jn.plots.density(jn.hessian(loss, stalled.params, (x, y)).density(), ax=right)
right.set_title("The Hessian's spectrum where training stalled")
file = sys.argv[1] if len(sys.argv) > 1 else "escape_a_saddle.png"
figure.savefig(file, dpi=110)
print(f"Saved {file}")
