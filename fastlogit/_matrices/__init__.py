"""The storage layouts of a feature matrix, and its products on any backend."""
