# A small embedding model, for /v1/embeddings. Its own library cuts texts at 256 tokens.
version: 1
name: minilm
model:
  name: sentence-transformers/all-MiniLM-L6-v2
