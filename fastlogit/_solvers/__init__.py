"""The exact solver and its inference. It reads data only through a `DataTerm`.

A parameter vector holds the coefficients, feature by feature, then one intercept for each logit.
"""
