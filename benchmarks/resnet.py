"""A pretrained ResNet-18, once for JAX and once for torch. It downloads 47 MB."""

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_images


def load():
    """The weights, and the batch statistics."""
    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    statistics = {name: x for name, x in stored.items() if "running" in name}
    return {name: x for name, x in stored.items() if name.endswith(("weight", "bias"))}, statistics


def crops(rows, size=64):
    """Of scikit-learn's two photographs, with ImageNet's labels for a palace and a daisy."""
    photographs, rng = load_sample_images().images, np.random.default_rng(0)
    corners = rng.integers(0, 427 - 4 * size, (rows, 2))
    images = [
        photographs[i % 2][y:, x:][::4, ::4][:size, :size] for i, (y, x) in enumerate(corners)
    ]
    scaled = (np.float32(images) / 255 - 0.45) / 0.225
    return scaled.transpose(0, 3, 1, 2).copy(), np.resize(np.int32([698, 985]), rows)


def logits(weights, statistics, x, convolve, pool, relu):
    def layer(conv, norm, x, stride=1):
        kernel = weights[f"{conv}.weight"]
        mean, variance = (statistics[f"{norm}.running_{part}"] for part in ("mean", "var"))
        gain = weights[f"{norm}.weight"] * (variance + 1e-5) ** -0.5
        shift = weights[f"{norm}.bias"] - gain * mean
        y = convolve(x, kernel, stride, kernel.shape[-1] // 2)
        return y * gain[:, None, None] + shift[:, None, None]

    x = pool(relu(layer("conv1", "bn1", x, 2)))
    for block in (f"layer{i}.{j}" for i in range(1, 5) for j in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = relu(layer(f"{block}.conv1", f"{block}.bn1", x, 1 + shrinks))
        x = layer(f"{block}.downsample.0", f"{block}.downsample.1", x, 2) if shrinks else x
        x = relu(x + layer(f"{block}.conv2", f"{block}.bn2", y))
    return x.mean((2, 3)) @ weights["fc.weight"].T + weights["fc.bias"]


def in_jax(weights, statistics, x):
    def convolve(x, kernel, stride, padding):
        return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, [(padding, padding)] * 2)

    def pool(x):
        padding = (0, 0), (0, 0), (1, 1), (1, 1)
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)

    return logits(weights, statistics, x, convolve, pool, jax.nn.relu)


def in_torch(weights, statistics, x):
    from torch.nn import functional

    def convolve(x, kernel, stride, padding):
        return functional.conv2d(x, kernel, None, stride, padding)

    return logits(
        weights,
        statistics,
        x,
        convolve,
        lambda x: functional.max_pool2d(x, 3, 2, 1),
        functional.relu,
    )
