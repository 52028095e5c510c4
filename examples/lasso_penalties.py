"""Tune a lasso's penalties, one per feature, by the gradient of the validation error."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jopt

jax.config.update("jax_enable_x64", True)


def held_out_error(log_penalties, train, held_out):
    fit = jopt.lasso(*train, 0.2, penalty_weights=jnp.exp(log_penalties))
    return jnp.mean((fit.predict(held_out[0]) - held_out[1]) ** 2)


def main(steps=30):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3, 80, 40))
    y = X[..., :5] @ np.array([3, -2, 2, 1, -1]) + 0.5 * rng.normal(size=(3, 80))
    train, validation, test = zip(X, y, strict=True)

    value_and_grad, optimizer = jax.jit(jax.value_and_grad(held_out_error)), optax.adam(0.1)
    initial = log_penalties = jnp.zeros(40)
    state = optimizer.init(log_penalties)
    for _ in range(steps):
        updates, state = optimizer.update(
            value_and_grad(log_penalties, train, validation)[1], state
        )
        log_penalties = optax.apply_updates(log_penalties, updates)

    before, after = (value_and_grad(p, train, test)[0] for p in (initial, log_penalties))
    print(f"test error {before:.3f} with one penalty, {after:.3f} with tuned ones")
    return before, after


if __name__ == "__main__":
    main()
