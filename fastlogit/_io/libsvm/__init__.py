"""The reader of LIBSVM text. `reading` has its entry points."""
