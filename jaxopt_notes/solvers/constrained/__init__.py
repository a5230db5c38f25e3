"""Equalities and inequalities: solving with them, their duals, and judging a point."""
