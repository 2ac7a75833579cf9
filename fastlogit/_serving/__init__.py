"""Prediction from a model file, without scikit-learn."""
