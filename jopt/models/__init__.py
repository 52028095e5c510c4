"""Statistical models, which take data and return a fit."""
