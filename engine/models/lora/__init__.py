"""LoRA adapters: their files, and their buffers in a worker."""
