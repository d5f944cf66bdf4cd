"""Attention over a paged cache: with keys and values for each KV head, or with latents that all heads share."""
