"""The loop around a solver: termination, verification and recovery."""
