"""Quantized weights in the one form that every file layout is read into, and that every backend packs from."""
