"""Least squares and likelihoods, with standard errors."""
