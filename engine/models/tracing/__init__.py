"""Finds out whether a model can run through transformers' own modules, and with which caches. No weight is read."""
