"""The kernels that treat each token on its own: over its whole row, or head by head."""
