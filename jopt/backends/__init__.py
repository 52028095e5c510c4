"""Runs a state machine over a batch: as one native kernel if it can, otherwise through XLA."""
