"""The books of the paged KV cache: what each layer needs, and which request holds which block. It imports no torch."""
