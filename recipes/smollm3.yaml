# SmolLM3 3B, which reasons and calls tools: 5.7 GiB of weights, or half of that with model.quantization=int8.
version: 1
name: smollm3
model:
  name: HuggingFaceTB/SmolLM3-3B
workload: {dataset: random, input_len: 32, output_len: 16}
