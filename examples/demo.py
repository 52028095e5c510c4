"""Fit a 2-D Gaussian to each of scikit-learn's 1,797 digit images, and differentiate the fits."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import jopt

jax.config.update("jax_enable_x64", True)

GRID = tuple(np.mgrid[:8, :8] - 3.5)
P0 = {"level": 2.0, "slope": np.zeros(2), "precision": np.array([0.1, 0.3])}


def gaussian(grid, p):
    """Natural parameters stay finite for a digit that is flat along one axis."""
    exponent = sum(p["slope"][i] * t - p["precision"][i] * t**2 / 2 for i, t in enumerate(grid))
    return jnp.exp(p["level"] + exponent)


@jax.jit
def fit_all(images):
    return jax.vmap(lambda image: jopt.curve_fit(gaussian, GRID, image, P0))(images)


def compute_mean_width(gamma, images):
    """The Gaussians' mean width after gamma correction. Failed fits are masked out."""
    fits = fit_all(16 * (images / 16 + 1e-3) ** gamma)
    is_valid = fits.converged & (fits.x["precision"][:, 1] > 0.05)
    precision = jnp.where(is_valid, fits.x["precision"][:, 1], 1)
    return jnp.mean(precision**-0.5, where=is_valid)


def main():
    images = jnp.asarray(load_digits().images)
    jax.block_until_ready(fit_all(images))  # the first call compiles
    start = time.perf_counter()
    fits = jax.block_until_ready(fit_all(images))
    seconds = time.perf_counter() - start
    choice = jopt.explain_backend(fit_all, images)[0]
    print(f"backend: {choice.backend} ({choice.reason})")
    print(f"{len(images)} fits in {seconds * 1e3:.1f} ms: {len(images) / seconds:,.0f} fits/s")
    print(fits)

    width, gradient = jax.value_and_grad(compute_mean_width)(1.0, images)
    difference = (
        compute_mean_width(1 + 1e-5, images) - compute_mean_width(1 - 1e-5, images)
    ) / 2e-5
    print(f"mean width {width:.4f} pixels")
    print(
        f"d(width)/d(gamma) through the fits {gradient:.5f}, by finite differences {difference:.5f}"
    )
    return fits, gradient, difference


if __name__ == "__main__":
    main()
