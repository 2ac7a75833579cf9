"""Checks and converts user input."""
