model: {name: ./windowed, max_model_len: 512}
device: {threads: 1}
cache: {memory: 256KiB}
workload: {input_len: 200, output_len: 100}
slo: {p90_e2e: 1s}
