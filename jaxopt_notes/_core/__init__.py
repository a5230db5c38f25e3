"""What every layer uses: trees, checks, compilation and results."""
