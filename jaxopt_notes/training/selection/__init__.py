"""Choosing among models: splits, cross-validation, sweeps and bounds."""
