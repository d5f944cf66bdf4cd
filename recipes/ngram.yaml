# SmolLM2-1.7B, drafting from the text so far: for editing and extraction.
version: 1
name: ngram
model:
  name: HuggingFaceTB/SmolLM2-1.7B-Instruct
speculative:
  method: ngram
  num_speculative_tokens: 8
