# A small open chat model that runs well on a laptop's CPU.
version: 1
name: smollm2
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
workload: {dataset: random, input_len: 32, output_len: 16}
