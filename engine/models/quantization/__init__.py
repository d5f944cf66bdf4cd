"""Quantized weights: the schemes that safetensors checkpoints use, and quantizing at load."""
