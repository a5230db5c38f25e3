"""Arrays in 8 bits a number. Each block has a small floating-point format that fits its range."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

BLOCK = 256
_FINEST, _COARSEST = 16, 20  # bits of a float32 that are dropped, which leaves 7 to 3 of its 23
_MAGNITUDE = np.int32(0x7FFFFFFF)


class Blocks(NamedTuple):
    """A code counts steps down from its block's largest magnitude, in the bits of a float32.

    With 3 bits of mantissa that spans a ratio of 2³² in a block without negative numbers, such as
    a second moment's, and 2¹⁶ in one with a sign bit. Code 0 is 0.
    """

    codes: jax.Array  # in the array's shape
    headers: jax.Array  # that magnitude, and in its low bits the bits dropped and whether signed


def _in_blocks(x: jax.Array) -> jax.Array:
    return jnp.pad(x.ravel(), (0, -x.size % BLOCK)).reshape(-1, BLOCK)


def _like(blocks: jax.Array, model: jax.Array) -> jax.Array:
    return blocks.ravel()[: model.size].reshape(model.shape)


def quantized(x: jax.Array, noise: jax.Array) -> Blocks:
    """Rounded up or down by 32 bits of ``noise`` for each number, so that the mean is exact.

    A number below the range becomes 0. If none is negative it becomes the least one, which is safe
    to divide by.
    """
    bits = jax.lax.bitcast_convert_type(_in_blocks(x.astype(np.float32)), np.int32)
    sizes = jnp.minimum(bits & _MAGNITUDE, 0x7FC00000)
    signed = ((bits < 0) & (sizes > 0)).any(1, keepdims=True).astype(np.int32)
    largest, levels = sizes.max(1, keepdims=True), 255 >> signed
    span = largest - jnp.where(sizes > 0, sizes, largest).min(1, keepdims=True)
    drop = jnp.clip(32 - jax.lax.clz(span // (levels - 2)), _FINEST, _COARSEST)
    top = -(-largest >> drop)
    dither = (_in_blocks(noise) >> (32 - drop).astype(np.uint32)).astype(np.int32)
    codes = jnp.maximum(((sizes + dither) >> drop) - top + levels, 1 - signed) * (sizes > 0)
    codes |= signed * (bits < 0) << 7
    return Blocks(_like(codes.astype(np.uint8), x), (top << drop | drop << 1 | signed)[:, 0])


def restored(stored: Blocks) -> jax.Array:
    codes, headers = _in_blocks(stored.codes).astype(np.int32), stored.headers[:, None]
    signed, drop = headers & 1, headers >> 1 & 31
    levels = 255 >> signed
    sizes = jnp.where(codes & levels, (headers >> drop) - levels + (codes & levels) << drop, 0)
    bits = sizes | (signed & codes >> 7) << 31
    return _like(jax.lax.bitcast_convert_type(bits, np.float32), stored.codes)
