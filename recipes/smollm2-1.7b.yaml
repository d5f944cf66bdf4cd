# The largest SmolLM2: 3.2 GiB of weights, and much better answers.
version: 1
name: smollm2-1.7b
model:
  name: HuggingFaceTB/SmolLM2-1.7B-Instruct
workload: {dataset: random, input_len: 32, output_len: 16}
