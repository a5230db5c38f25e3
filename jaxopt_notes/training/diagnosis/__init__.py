"""Why a loss is too high."""
