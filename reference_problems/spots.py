"""Photon counts of Gaussian spots on 7 by 7 pixels."""

import jax.numpy as jnp
import numpy as np

import jopt

PIXELS = np.mgrid[:7, :7].reshape(2, -1).astype(float)


def evaluate_spot(t, p, xp=jnp):
    """p is the photon count, the position, the width and the background."""
    squared_distance = (t[0] - p[1]) ** 2 + (t[1] - p[2]) ** 2
    return p[0] / (2 * np.pi * p[3] ** 2) * xp.exp(-squared_distance / (2 * p[3] ** 2)) + p[4]


def generate_spots(count, photon_count, background_range):
    """The true parameters and the counts. The background is log-uniform."""
    rng = np.random.default_rng(0)
    background = np.exp(rng.uniform(*np.log(background_range), count))
    position, width = rng.uniform(2.5, 3.5, (count, 2)), rng.uniform(1, 1.3, count)
    truth = np.c_[np.full(count, photon_count), position, width, background]
    return truth, rng.poisson(evaluate_spot(PIXELS, truth.T[..., None], np)).astype(float)


def estimate_spot(counts):
    background = jnp.maximum(jnp.mean(counts[:7]), 0.1)
    return jnp.stack([jnp.maximum(jnp.sum(counts) - 49 * background, 20), 3, 3, 1.2, background])


def fit_spot(counts, loss="poisson", **options):
    p0 = estimate_spot(counts)
    return jopt.curve_fit(evaluate_spot, PIXELS, counts, p0, loss=loss, **options)
