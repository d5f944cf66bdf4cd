"""Trains heads for speculative decoding, by distilling the model's own answers. Start reading at job.py."""
