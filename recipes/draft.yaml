# SmolLM2-1.7B, with SmolLM2-135M drafting for it: for chat and code.
version: 1
name: draft
model:
  name: HuggingFaceTB/SmolLM2-1.7B-Instruct
speculative:
  method: draft
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  num_speculative_tokens: 8
