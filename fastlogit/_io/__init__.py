"""Readers of data files, and training data from them in bounded memory."""
