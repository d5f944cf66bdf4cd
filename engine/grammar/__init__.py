"""Guided decoding. The frontend writes a grammar; beside the core it is vetted, compiled and matched."""
