# SmolLM2-135M with EAGLE-3 heads, which you train first.
# tune train-draft smollm2 --method eagle3 --prompts FILE
version: 1
name: eagle
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
speculative:
  method: eagle
  model: ./smollm2-eagle3
