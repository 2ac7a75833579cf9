"""The benchmarked operations, implemented with other libraries (the peers)."""
