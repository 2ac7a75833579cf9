"""Training on shards of rows that stay on their workers. Nothing here imports Dask."""
