"""The user's function as a jaxpr on a flat vector, and JAX's settings during a trace."""
