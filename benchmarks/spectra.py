"""No wrong verdict and no false ``converged`` on 300 awkward spectra, with and without a basis.

The checks assert; the table counts how often there was an answer at all.
"""

import numpy as np

from benchmarks.timing import row, table
from tests.curvature.spectra import awkward_matrix, check_pairs, check_verdict

WAYS = {"stored basis": ({}, {}), "lean": ({"max_bytes": 4000}, {"method": "lean"})}
ENDS = "largest", "smallest", "magnitude"

if __name__ == "__main__":
    table("300 spectra of size 100, in float32", "Way", "Verdicts", "Three pairs converged")
    matrices = [(awkward_matrix(seed, 100, np.float32), seed) for seed in range(300)]
    for way, (for_verdicts, for_pairs) in WAYS.items():
        verdicts = sum(check_verdict(*x, **for_verdicts)[0] for x in matrices)
        row(
            way, verdicts, sum(check_pairs(*x, 3, ENDS[x[1] // 100], **for_pairs) for x in matrices)
        )
