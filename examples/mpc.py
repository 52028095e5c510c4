"""Model-predictive control of a cart with limited force and speed, inside `lax.scan`."""

import jax
import jax.numpy as jnp
import numpy as np

import jopt

jax.config.update("jax_enable_x64", True)

HORIZON, TIME_STEP, TOP_SPEED = 12, 0.2, 0.8
DYNAMICS, INPUT_MATRIX = np.array([[1, TIME_STEP], [0, 1]]), np.array([TIME_STEP**2 / 2, TIME_STEP])


def advance_state(state, force):
    return DYNAMICS @ state + INPUT_MATRIX * force


def predict_states(forces, state):
    return jax.lax.scan(lambda s, force: (advance_state(s, force),) * 2, state, forces)[1]


def plan_forces(state, previous):
    def cost(forces):
        return jnp.sum(predict_states(forces, state) ** 2) + 0.1 * forces @ forces

    def speed_constraint(forces):
        return predict_states(forces, state)[:, 1] ** 2 - TOP_SPEED**2

    return jopt.minimize(
        cost, np.zeros(HORIZON), bounds=(-1, 1), ineq=speed_constraint, warm_start=previous
    )


@jax.jit
def simulate(state):
    """The states, each plan's result, and the first plan's, which had no warm start."""

    def control(carry, _):
        state, result = carry[0], plan_forces(*carry)
        return (advance_state(state, result.x[0]), result), (state, result)

    first = plan_forces(state, None)
    return *jax.lax.scan(control, (state, first), length=60)[1], first


if __name__ == "__main__":
    states, plans, first = simulate(jnp.array([3.0, 0.0]))
    print(f"final position {states[-1, 0]:.4f}")
    print(f"{first.steps} steps cold, {plans.check().steps.mean():.1f} on average when warm")
