"""Descriptions of a model and of its shards. They import no torch, so a plan can read them."""
