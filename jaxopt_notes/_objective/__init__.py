"""A user's function, model, data and devices, read once."""
