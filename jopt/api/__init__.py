"""The entry points: input conversion, the choice of solver, compilation and results."""
