# A small reranker, for /v1/rerank and /v1/score. A query and a document together can have 512 tokens.
version: 1
name: ms-marco
model:
  name: cross-encoder/ms-marco-MiniLM-L6-v2
