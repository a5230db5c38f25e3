"""Run the suites named on the command line, or all of them, each in a process of its own."""

import subprocess
import sys

SUITES = (
    "optimizers",
    "wrappers",
    "convergence",
    "fit",
    "selection",
    "scaling",
    "diagnosis",
    "losses",
    "corners",
    "curvature",
    "spectra",
    "pretrained",
    "solvers",
    "constraints",
    "accuracy",
    "rescaled",
    "breadth",
    "tracing",
)

for suite in sys.argv[1:] or SUITES:
    if suite not in SUITES:
        sys.exit(f"there is no suite '{suite}'; choose from {', '.join(SUITES)}")
    subprocess.run([sys.executable, "-m", f"benchmarks.{suite}"], check=True)
