"""Fine-tune distilgpt2 on sentences of Python's language reference, padded to one length.

Batches hold different numbers of real tokens, and yet the perplexity does not depend on their size.
This needs the ``pretrained`` extra, and downloads 350 MB from huggingface.co the first time.
"""

import re
from pydoc_data.topics import topics

import gpt2
import numpy as np

import jaxopt_notes as jn

TRAIN_ROWS, VALIDATION_ROWS, LENGTH = 128, 24, 32


def sentences():
    """The distinct sentences of the prose that ``help()`` shows."""
    paragraphs = [p for topic in topics.values() for p in topic.split("\n\n") if p[:1].isalpha()]
    found = {s for p in paragraphs for s in re.split(r"(?<=\.) (?=[A-Z])", " ".join(p.split()))}
    return sorted(s for s in found if s.endswith("."))


params, tokenizer = gpt2.load("distilbert/distilgpt2")
chosen = np.random.default_rng(0).choice(sentences(), TRAIN_ROWS + VALIDATION_ROWS, replace=False)
texts = [tokenizer.encode(f"<|endoftext|>{sentence}").ids for sentence in chosen]
train, validation = gpt2.padded(texts[:TRAIN_ROWS], LENGTH), gpt2.padded(texts[TRAIN_ROWS:], LENGTH)
lengths = (validation[1] != gpt2.PADDING).sum(1)
print(f"The validation sentences have {lengths.min()} to {lengths.max()} tokens.")


def perplexity(params, batch_size):
    return np.exp(float(jn.evaluate(gpt2.loss, params, validation, batch_size)))


before = perplexity(params, 16)
print(f"Validation perplexity of the pretrained model: {before:.3f}")

run = jn.fit(gpt2.loss, params, jn.adamw(1e-4), train, epochs=1, batch_size=16)
print(run)

after = {size: perplexity(run.params, size) for size in (16, 4, 1)}
for size, value in after.items():
    print(f"Validation perplexity at batch size {size:>2}: {value:.3f}")
assert after[16] < before
np.testing.assert_allclose([after[4], after[1]], after[16], rtol=1e-4)
