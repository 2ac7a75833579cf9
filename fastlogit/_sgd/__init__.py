"""Stochastic training: one loop and one set of update rules for every model."""
