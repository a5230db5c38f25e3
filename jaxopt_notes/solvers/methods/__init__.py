"""How a solver steps: directions, line searches, trust regions and their recipes."""
