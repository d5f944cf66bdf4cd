"""Quantized safetensors checkpoints. `checkpoint.py` is the way in; only `assembly.py` and its imports need torch."""
