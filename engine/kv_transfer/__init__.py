"""The workers' half of KV transfer, and the stores that hold the entries."""
