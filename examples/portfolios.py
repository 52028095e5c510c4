"""A batch of long-only portfolios, and how each one's realized return depends on the forecast."""

import jax
import jax.numpy as jnp
import numpy as np

import jopt

jax.config.update("jax_enable_x64", True)


def optimize_portfolio(forecast, covariance, aversion):
    """The weights that best trade expected return against risk, with at most 40% in one asset."""
    return jopt.solve_qp(
        aversion * covariance, -forecast, A=jnp.ones(forecast.size), b=1, bounds=(0, 0.4)
    )


def market(assets=8):
    rng = np.random.default_rng(0)
    loadings = rng.normal(0, 0.1, (assets, 3))
    forecast, realized = rng.normal(0.05, 0.03, (2, assets))
    return forecast, loadings @ loadings.T + 0.01 * np.eye(assets), realized


@jax.jit
def returns_and_gradients(forecast, covariance, realized, aversions):
    def realized_return(forecast, aversion):
        return optimize_portfolio(forecast, covariance, aversion).x @ realized

    return jax.vmap(jax.value_and_grad(realized_return), (None, 0))(forecast, aversions)


if __name__ == "__main__":
    returns, gradients = returns_and_gradients(*market(), np.geomspace(1, 100, 1000))
    print(f"returns from {returns.min():.3f} to {returns.max():.3f}")
    print("the mean gradient in the forecast:", gradients.mean(0).round(3))
