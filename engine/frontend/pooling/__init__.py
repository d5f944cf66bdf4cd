"""Requests whose answer is made of a model's states, and not of tokens: embeddings, labels and scores."""
