"""Reads CSV, TSV and Parquet files through PyArrow, in bounded memory."""
