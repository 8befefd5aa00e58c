"""Building blocks on tiles of rows: cross-products, Cholesky, Householder QR and inverses."""
