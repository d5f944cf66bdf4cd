"""GGUF, llama.cpp's format: one file, or a split set, with a model's settings, tokenizer and quantized tensors.

header.py and split_set.py read the container. config.py, layout.py and tokenizer.py undo what llama.cpp's converter
did to a model. Only tensors.py and blocks.py import torch.
"""
