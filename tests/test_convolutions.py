import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_notes as jn
from jaxopt_notes._core.xla_cpu import with_fast_convolutions

IMAGES = np.random.default_rng(0).standard_normal((6, 4, 7, 5), "f")
KERNEL = np.random.default_rng(1).standard_normal((4, 2, 3, 2), "f")


def loss(kernel, images):
    def convolve(x):
        return jax.lax.conv_general_dilated(
            x, kernel, (2, 1), "SAME", None, (1, 2), feature_group_count=2
        )

    return jnp.mean(jnp.sin(jax.checkpoint(convolve)(convolve(images)) / 10) ** 2)


@pytest.mark.parametrize("derivative", [jax.grad, jax.hessian])
def test_converted_convolutions_give_the_same_numbers(derivative):
    def looped(kernel):
        return jax.lax.map(lambda images: derivative(loss)(kernel, images), IMAGES[None])

    np.testing.assert_allclose(
        jax.jit(with_fast_convolutions(looped))(KERNEL), looped(KERNEL), atol=1e-6
    )


def test_fit_and_curvature_convolve_channels_last():
    def analyse(kernel):
        trained = jn.fit(loss, kernel, jn.sgd(0.1), IMAGES, epochs=2, batch_size=3).params
        return jn.hessian(loss, trained, IMAGES).density(method="lanczos")

    text = jax.jit(analyse).lower(KERNEL).as_text()
    assert (
        text.count("stablehlo.convolution")
        == text.count("[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]")
        > 0
    )
