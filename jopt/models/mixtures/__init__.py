"""Finite mixtures. Each family of components is one module, and `fit.py` fits any family."""
