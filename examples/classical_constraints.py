"""Three textbook problems whose Lagrange multipliers have a direct interpretation."""

import jax
import jax.numpy as jnp
import numpy as np

import jopt

jax.config.update("jax_enable_x64", True)


def nearest_in_ball(point):
    return jopt.minimize(lambda w: jnp.sum((w - point) ** 2), np.zeros(2), ineq=lambda w: w @ w - 1)


def unigram(counts):
    """The word probabilities of maximum likelihood. The multiplier is the number of words."""
    return jopt.minimize(
        lambda p: -counts @ jnp.log(p), np.full(len(counts), 0.5), eq=lambda p: p.sum() - 1
    )


def principal_component(scatter, x0):
    """The direction of greatest variance. The multiplier is that variance."""
    return jopt.minimize(lambda w: -w @ scatter @ w, x0, eq=lambda w: w @ w - 1)


if __name__ == "__main__":
    data = np.random.default_rng(0).normal(size=(100, 3)) * [3, 2, 1]
    data -= data.mean(0)
    for result in (
        nearest_in_ball(np.array([3.0, 4.0])),
        unigram(np.array([3, 4] + [1] * 11)),
        principal_component(data.T @ data, np.ones(3)),
    ):
        print(result)
