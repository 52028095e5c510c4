"""Train a deep-equilibrium classifier on the digits data, in float32.

The hidden layer is the fixed point z = tanh(Wz + Ux + b). Its gradient is implicit, so training
stores no iterates.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jopt

HIDDEN_SIZE, BATCH_SIZE = 48, 100


def cell(z, recurrent, injection):
    return jnp.tanh(recurrent @ z + injection)


class Classifier(eqx.Module):
    recurrent: jax.Array
    encoder: eqx.nn.Linear
    decoder: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.recurrent = (
            jax.random.normal(keys[0], (HIDDEN_SIZE, HIDDEN_SIZE), "float32") / HIDDEN_SIZE
        )
        self.encoder = eqx.nn.Linear(64, HIDDEN_SIZE, dtype="float32", key=keys[1])
        self.decoder = eqx.nn.Linear(HIDDEN_SIZE, 10, dtype="float32", key=keys[2])

    def __call__(self, image):
        # A spectral norm below 1 makes the cell a contraction, with one fixed point.
        recurrent = 0.9 * self.recurrent / jnp.maximum(jnp.linalg.norm(self.recurrent, 2), 0.9)
        result = jopt.fixed_point(
            cell, jnp.zeros(HIDDEN_SIZE, "float32"), (recurrent, self.encoder(image))
        )
        return self.decoder(jnp.where(result.converged, result.x, 0)), result.converged


def loss(model, images, labels):
    logits, _ = jax.vmap(model)(images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def main(steps=300):
    images, labels = load_digits(return_X_y=True)
    images, rng = (images / 16).astype("float32"), np.random.default_rng(0)
    train, test = np.split(rng.permutation(len(images)), [1400])
    model, optimizer = Classifier(jax.random.key(0)), optax.adam(1e-2)

    @jax.jit
    def update(model, state, images, labels):
        updates, state = optimizer.update(jax.grad(loss)(model, images, labels), state)
        return optax.apply_updates(model, updates), state

    state = optimizer.init(model)
    for _ in range(steps):
        batch = rng.choice(train, BATCH_SIZE, replace=False)
        model, state = update(model, state, images[batch], labels[batch])

    logits, converged = jax.vmap(model)(images[test])
    accuracy = np.mean(logits.argmax(axis=1) == labels[test])
    print(f"test accuracy {accuracy:.3f}; {converged.sum()} of {len(test)} equilibria converged")
    return accuracy, converged


if __name__ == "__main__":
    main()
