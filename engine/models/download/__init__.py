"""Getting files from the Hugging Face hub, and finding them in its cache. It knows nothing of what they hold."""
