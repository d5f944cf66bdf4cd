"""Weights on a GPU: how each format is packed, and the loads and products that the matmuls and the embedding share."""
