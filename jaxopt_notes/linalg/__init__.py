"""Matrix-free linear algebra: plain functions over a product of a symmetric matrix and a vector."""
