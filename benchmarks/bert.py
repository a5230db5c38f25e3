"""A pretrained BERT encoder in plain JAX, with a classifier on its mean. It downloads 90 MB."""

import pydoc_data.topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

NAME, LAYERS, HEADS, WIDTH = "sentence-transformers/all-MiniLM-L6-v2", 6, 12, 384
WORDS = "embeddings.word_embeddings.weight"


def load(dtype="float32", depth=LAYERS):
    stored = load_file(hf_hub_download(NAME, "model.safetensors"))
    unused = "pooler", *(f"encoder.layer.{i}." for i in range(depth, LAYERS))
    used = (
        name for name, x in stored.items() if x.dtype.kind == "f" and not name.startswith(unused)
    )
    base = {name: jnp.asarray(stored[name], dtype) for name in used}
    return {"base": base, "head": jnp.zeros((WIDTH, 2))}


def with_adapter(params, rank=8, rng=0):
    """LoRA on the queries and the values."""
    rng = np.random.default_rng(rng)
    names = [name for name in params["base"] if name.endswith(("query.weight", "value.weight"))]
    down = (jnp.array(rng.standard_normal((WIDTH, rank), "f") / WIDTH**0.5) for _ in names)
    pairs = ((x, jnp.zeros((rank, WIDTH))) for x in down)
    return params | {"lora": dict(zip(names, pairs, strict=True))}


def tokens(texts):
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if hasattr(tokenizer, "compile"):  # from version 1, only a compiled tokenizer encodes
        tokenizer = tokenizer.compile()
    return [np.int32(tokenizer.encode(text).ids) for text in texts]


def sentences(rows, length=32):
    """Pieces of Python's help text, labelled by whether they come from its second half."""
    ids = np.concatenate(tokens(pydoc_data.topics.topics.values()))
    starts = np.linspace(0, len(ids) - length, rows).astype(int)
    return ids[starts[:, None] + np.arange(length)], np.int32(starts > len(ids) / 2)


def logits(params, ids):
    base = params["base"]

    def dense(name, x):
        y = x @ base[f"{name}.weight"].T + base[f"{name}.bias"]
        adapter = params.get("lora", {}).get(f"{name}.weight")
        return y if adapter is None else y + x @ adapter[0] @ adapter[1]

    def norm(name, x):
        x = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=1e-12)
        return x * base[f"{name}.LayerNorm.weight"] + base[f"{name}.LayerNorm.bias"]

    words, places, kinds = (
        base[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
    )
    x = norm("embeddings", (words[ids] + places[: ids.shape[1]] + kinds[0]).astype("float32"))
    depth = sum(name.endswith("intermediate.dense.bias") for name in base)
    for layer in (f"encoder.layer.{i}" for i in range(depth)):
        heads = (dense(f"{layer}.attention.self.{part}", x) for part in ("query", "key", "value"))
        mixed = jax.nn.dot_product_attention(*(y.reshape(*ids.shape, HEADS, -1) for y in heads))
        mixed = dense(f"{layer}.attention.output.dense", mixed.reshape(x.shape))
        x = norm(f"{layer}.attention.output", x + mixed)
        hidden = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", hidden))
    return x.mean(1) @ params["head"]


def loss(params, batch):
    return optax.softmax_cross_entropy_with_integer_labels(
        logits(params, batch[0]), batch[1]
    ).mean()
