# SmolLM2-135M with Medusa heads, which you train first.
# tune train-draft smollm2 --method medusa --prompts FILE
version: 1
name: medusa
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
speculative:
  method: medusa
  model: ./smollm2-medusa
