"""Side-by-side timings against other libraries. Run with ``make bench``."""
