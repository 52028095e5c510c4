"""Penalized linear regression."""
