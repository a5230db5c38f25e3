"""GPT-2 in plain JAX, without dropout. Only ``load`` needs the ``pretrained`` extra."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_notes as jn

HEAD_SIZE = 64  # in every size of GPT-2
PADDING = -1  # the label of a position after the end of a text


def layer_norm(layer, x):
    x = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=1e-5)
    return x * layer["w"] + layer["b"]


def dense(layer, x):
    return x @ layer["w"] + layer["b"]


def attention(block, x):
    heads = dense(block["qkv"], x).reshape(*x.shape[:-1], -1, HEAD_SIZE)
    mixed = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=-2), is_causal=True)
    return dense(block["out"], mixed.reshape(x.shape))


def mlp(block, x):
    return dense(block["down"], jax.nn.gelu(dense(block["up"], x)))


def logits(params, tokens):
    """Of the token after each one. Attention is causal, so padding on the right needs no mask."""
    x = jnp.take(params["tokens"], tokens, axis=0) + params["positions"][: tokens.shape[-1]]
    for block in params["blocks"]:
        x += attention(block, layer_norm(block["attention_norm"], x))
        x += mlp(block, layer_norm(block["mlp_norm"], x))
    return layer_norm(params["norm"], x) @ params["tokens"].T


def loss(params, batch):
    """The mean over real tokens, whose exponential is the perplexity."""
    tokens, labels = batch
    return jn.losses.cross_entropy(logits(params, tokens), labels, ignore_label=PADDING)


def padded(texts, length):
    """Lists of token ids as rows of inputs and next-token labels, cut or padded to ``length``."""
    tokens = np.zeros((len(texts), length), np.int32)
    labels = np.full_like(tokens, PADDING)
    for row, ids in enumerate(texts):
        count = min(len(ids) - 1, length)
        tokens[row, :count], labels[row, :count] = ids[:count], ids[1 : count + 1]
    return tokens, labels


_BLOCK = {
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}


def from_checkpoint(tensors):
    """The parameters, from tensors named as in the transformers library."""
    tensors = {name.removeprefix("transformer."): x for name, x in tensors.items()}
    depth = sum(name.endswith(".ln_1.weight") for name in tensors)

    def layer(name):
        return {"w": tensors[f"{name}.weight"], "b": tensors[f"{name}.bias"]}

    return {
        "tokens": tensors["wte.weight"],
        "positions": tensors["wpe.weight"],
        "blocks": [
            {ours: layer(f"h.{index}.{theirs}") for ours, theirs in _BLOCK.items()}
            for index in range(depth)
        ],
        "norm": layer("ln_f"),
    }


def load(name="distilbert/distilgpt2"):
    """The parameters and the tokenizer of a GPT-2 on huggingface.co."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    params = from_checkpoint(load_file(hf_hub_download(name, "model.safetensors")))
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from version 1, only a compiled tokenizer encodes
        tokenizer = tokenizer.compile()
    return jax.device_put(params), tokenizer
