model: {name: ./llama}
cache: {memory: 32MiB}
slo: {p50_e2e: 2s}
search:
  space: {parallel.data: [1, 2]}
