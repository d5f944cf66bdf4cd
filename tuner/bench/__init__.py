"""Benchmarks: the load generator for any OpenAI-compatible server, runs of the engine alone, and their statistics."""
