"""Objectives and data terms over Dask collections, whose blocks stay on their workers."""
