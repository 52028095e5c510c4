"""Tune a logistic regression's penalties, one per feature, by the validation loss's gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_breast_cancer

import jopt

jax.config.update("jax_enable_x64", True)


def logistic_loss(weights, features, labels):
    return optax.sigmoid_binary_cross_entropy(features @ weights, labels).mean()


def penalized_loss(weights, log_penalties, features, labels):
    return logistic_loss(weights, features, labels) + jnp.exp(log_penalties) @ weights**2 / 2


def held_out_loss(log_penalties, train, held_out):
    fit = jopt.minimize(penalized_loss, jnp.zeros_like(log_penalties), (log_penalties, *train))
    return logistic_loss(fit.x, *held_out)


def main(steps=40):
    features, labels = load_breast_cancer(return_X_y=True)
    features = (features - features.mean(0)) / features.std(0)
    splits = np.array_split(np.random.default_rng(0).permutation(len(labels)), 3)
    train, validation, test = ((features[split], labels[split]) for split in splits)

    value_and_grad, optimizer = jax.jit(jax.value_and_grad(held_out_loss)), optax.adam(0.1)
    initial = log_penalties = jnp.zeros(features.shape[1])
    state = optimizer.init(log_penalties)
    for _ in range(steps):
        updates, state = optimizer.update(
            value_and_grad(log_penalties, train, validation)[1], state
        )
        log_penalties = optax.apply_updates(log_penalties, updates)

    before, after = (held_out_loss(p, train, test) for p in (initial, log_penalties))
    print(f"test loss {before:.4f} with unit penalties, {after:.4f} with tuned ones")
    return before, after


if __name__ == "__main__":
    main()
