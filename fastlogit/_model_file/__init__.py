"""The file that `save` writes and `load` reads. docs/model-file.md describes it."""
