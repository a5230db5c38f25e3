"""The examples' GPT-2, on tiny random weights."""

import jax
import numpy as np
import pytest

from examples import gpt2

VOCABULARY, WIDTH = 11, 2 * gpt2.HEAD_SIZE
TEXTS = [[1, 2, 3], [4, 5, 6, 7, 8, 9, 10], [3, 3]]
logits, loss = jax.jit(gpt2.logits), jax.jit(gpt2.loss)


@pytest.fixture(scope="module")
def params():
    layers = {"ln_f": (WIDTH,)}
    for block in "h.0", "h.1":
        layers |= {f"{block}.ln_1": (WIDTH,), f"{block}.ln_2": (WIDTH,)}
        layers |= {f"{block}.attn.c_attn": (WIDTH, 3 * WIDTH), f"{block}.mlp.c_fc": (WIDTH, 8)}
        layers |= {f"{block}.attn.c_proj": (WIDTH, WIDTH), f"{block}.mlp.c_proj": (8, WIDTH)}
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (8, WIDTH)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return gpt2.from_checkpoint({k: 0.3 * rng.standard_normal(s, "f") for k, s in shapes.items()})


def test_a_token_changes_the_logits_from_its_own_position_on(params):
    first, second = logits(params, np.array([[1, 2, 3, 4, 5, 6], [1, 2, 3, 9, 5, 6]]))
    change = abs(first - second).max(-1)
    assert first.shape == (6, VOCABULARY)
    assert (change[:3] < 1e-6).all()
    assert (change[3:] > 1e-4).all()


def test_rows_are_shifted_by_one_and_cut_or_padded():
    tokens, labels = gpt2.padded(TEXTS, 3)
    np.testing.assert_array_equal(tokens, [[1, 2, 0], [4, 5, 6], [3, 0, 0]])
    np.testing.assert_array_equal(labels, [[2, 3, -1], [5, 6, 7], [3, -1, -1]])


def test_the_padded_loss_is_the_mean_over_the_tokens_of_each_text_alone(params):
    surprises = []
    for ids in map(np.array, TEXTS):
        log_probabilities = jax.nn.log_softmax(logits(params, ids[:-1]))
        surprises += list(-log_probabilities[np.arange(len(ids) - 1), ids[1:]])
    assert loss(params, gpt2.padded(TEXTS, 8)) == pytest.approx(np.mean(surprises), rel=1e-5)
