"""Model families, their shared layers, and finding and loading weights."""
