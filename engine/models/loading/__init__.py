"""Finds a checkpoint's files, and reads its config and tensors."""
