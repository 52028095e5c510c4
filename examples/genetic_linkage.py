"""The genetic-linkage model of Dempster, Laird and Rubin (1977), by EM.

Four classes of offspring have the probabilities ½ + θ/4, (1 − θ)/4, (1 − θ)/4 and θ/4. The latent
variable is the count in the first class that is due to its term θ/4.
"""

import jax
import jax.numpy as jnp

import jopt

jax.config.update("jax_enable_x64", True)


def e_step(theta, counts):
    return counts[0] * theta / (2 + theta)


def m_step(latent_count, theta, counts):
    return (latent_count + counts[3]) / (latent_count + counts[1:].sum())


def log_likelihood(theta, counts):
    return counts @ jnp.log(jnp.stack([2 + theta, 1 - theta, 1 - theta, theta]) / 4)


if __name__ == "__main__":
    print(jopt.em(e_step, m_step, 0.5, ([125, 18, 20, 34],), log_likelihood=log_likelihood))
