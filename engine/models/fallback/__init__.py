"""Runs a decoder that has no family here through transformers' own modules, on the paged cache."""
