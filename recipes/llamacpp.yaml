# Tunes llama.cpp's server, which must be on the PATH. Name a GGUF file: tune search llamacpp model.name=FILE.gguf
version: 1
name: llamacpp
model:
  name: ./model.gguf
external:
  command: [llama-server, --model, "{model}", --host, "{host}", --port, "{port}",
            --ctx-size, "{context}", --kv-unified, --parallel, "{slots}",
            --batch-size, "{batch}", --ubatch-size, "{batch}", --flash-attn, "{flash}", --cache-ram, "0"]
  params:  # the first value of each is the starting point
    context: 8192  # tokens, for all slots together
    slots: [4, 1, 2, 8, 16]
    batch: [512, 32, 64, 128]
    flash: ["on", "off"]
  ready_path: /health
  start_timeout: 2m
  version_command: [llama-server, --version]
workload: {dataset: random, input_len: 32, output_len: 16}
