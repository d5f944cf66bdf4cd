"""Imports a recipe from vLLM: from a `vllm serve` or `docker run` line, a script that holds one, or a config file."""
