"""Regularization paths: one problem, solved for a sequence of penalties."""
