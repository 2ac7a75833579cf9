"""Training and scoring on files, in bounded memory. Only `exact` imports scikit-learn."""
