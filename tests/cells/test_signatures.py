import numpy as np
from scipy import sparse

from nucleospot._core.cells import signatures
from nucleospot._core.cells.lattice import Lattice
from nucleospot._core.cells.mixtures import Mixtures


def test_the_fit_gene_by_gene_equals_em_on_dense_matrices(monkeypatch):
    monkeypatch.setattr(signatures, "_GENES_PER_BLOCK", 16)
    rng = np.random.default_rng(0)
    shares, reference = rng.dirichlet(np.ones(3), 70), rng.dirichlet(np.ones(50), 3)
    counts = rng.poisson(80 * shares @ (reference * rng.lognormal(0, 0.5, reference.shape)))
    counts[:, 7] = 0
    lattice = Lattice(rng.random((70, 2)), 1.0, np.ones(70, bool))
    spots = Mixtures(lattice, shares.astype("f4"), shares, counts.sum(axis=1).astype("f4"))

    exposure = (shares.T @ counts.sum(axis=1))[:, None]
    prior = reference + 0.1 * (exposure.T @ reference) / exposure.sum()
    expected = prior = prior * (counts.sum(axis=0) + 0.1) / (exposure.T @ prior)
    for _ in range(8):
        expected = (10 + expected * (shares.T @ (counts / (shares @ expected)))) / (10 / prior + exposure)

    fitted = signatures.fit_signatures(sparse.csr_matrix(counts.T), spots, reference)
    np.testing.assert_allclose(fitted.best_fit, expected, rtol=1e-4)
