"""Seeded matrices with awkward spectra, and checks of our answers against dense float64 ones."""

import numpy as np

import jaxopt_notes as jn

FAMILIES = {
    "even": lambda rng, n: rng.uniform(0.01, 1, n),
    "clustered": lambda rng, n: (
        rng.choice([0.1, 0.5, 1], n) + 10 ** rng.uniform(-7, -2) * rng.random(n)
    ),
    "repeated": lambda rng, n: np.resize(rng.uniform(0.05, 1, rng.integers(1, n // 2)), n),
    "low rank": lambda rng, n: rng.uniform(0.05, 1, n) * (np.arange(n) < rng.integers(1, 12)),
    "nearly singular": lambda rng, n: np.append(
        10 ** rng.uniform(-9, -2), rng.uniform(0.01, 1, n - 1)
    ),
    "graded": lambda rng, n: 10 ** rng.uniform(rng.uniform(-6, -1), 0, n),
}


def quadratic(x, matrices):
    return x @ matrices[0] @ x / 2


def awkward_matrix(seed, size, dtype):
    """Of each family: semidefinite, with one faint or several negative eigenvalues, or negated."""
    rng = np.random.default_rng(seed)
    values = list(FAMILIES.values())[seed % len(FAMILIES)](rng, size)
    match rng.integers(4):
        case 1:
            values[0] = -(10 ** rng.uniform(-5, -1))
        case 2:
            values *= rng.choice([-1, 1], size)
    values *= rng.choice([-1, 1, 1]) * rng.choice([1e-15, 1, 1e15])
    rotation = np.linalg.qr(rng.standard_normal((size, size)))[0] if seed % 5 else np.eye(size)
    matrix = (rotation * values) @ rotation.T
    return ((matrix + matrix.T) / 2).astype(dtype)


def allowed_kinds(values, eps):
    """The right verdict; or two, for an eigenvalue that is about as large as rounding errors."""
    kinds = set()
    for zero in np.array([4, 20, 100]) * eps * abs(values).max():
        negative, positive = values < -zero, values > zero
        if negative.any() and positive.any():
            kinds.add(jn.Kind.SADDLE)
        elif negative.all() or positive.all():
            kinds.add(jn.Kind.MINIMUM if positive.all() else jn.Kind.MAXIMUM)
        else:
            kinds.add(jn.Kind.DEGENERATE)
    return kinds


def check_verdict(matrix, seed, **options):
    """Assert that the verdict is not wrong. Returns whether there is one, and the spectral gap."""
    values = np.linalg.eigvalsh(matrix.astype(float))
    x = np.zeros(len(matrix), matrix.dtype)
    point = jn.classify(quadratic, x, matrix[None], method="lanczos", seed=seed, **options)
    allowed = allowed_kinds(values, np.finfo(matrix.dtype).eps)
    if np.count_nonzero(matrix) == np.count_nonzero(np.diag(matrix)):  # whose entries are exact
        allowed |= allowed_kinds(np.sign(np.diag(matrix)), 0)
    assert point.kind in allowed | {jn.Kind.UNDETERMINED}, (seed, point, values[[0, -1]])
    gap = abs(values[[0, -1]]).min() / max(np.ptp(values), abs(values).max())
    return point.kind != jn.Kind.UNDETERMINED, gap


def check_pairs(matrix, seed, k, which, method="lanczos", **options):
    """Assert that the residuals are true, and so is ``converged``. Returns that flag."""
    exact, eps = matrix.astype(float), np.finfo(matrix.dtype).eps
    values = np.linalg.eigvalsh(exact)
    H = jn.hessian(quadratic, np.zeros(len(matrix), matrix.dtype), matrix[None])
    pairs = H.eigenpairs(k, which, method=method, seed=seed, **options)
    found, vectors = np.asarray(pairs.values, float), np.asarray(pairs.vectors, float)
    rounding = eps * abs(values).max()

    residuals = np.linalg.norm(vectors @ exact - found[:, None] * vectors, axis=1)
    np.testing.assert_allclose(
        pairs.residuals, residuals, rtol=0.05, atol=8 * rounding, err_msg=seed
    )
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(k), atol=300 * eps, err_msg=seed)
    if pairs.converged:
        score = {"largest": np.positive, "smallest": np.negative, "magnitude": np.abs}[which]
        expected = np.sort(score(values))[::-1][:k]
        error, tolerance = abs(score(found) - expected), eps**0.5 * abs(expected) + 32 * rounding
        assert (error <= 2 * tolerance).all(), (seed, which, error / tolerance)
    return bool(pairs.converged)
