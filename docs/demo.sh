#!/usr/bin/env bash
# What `make demo` runs: tune and certify the default recipe, serve the result, measure it, stop.
set -euo pipefail
mkdir -p build/demo
cd build/demo
export TUNE_HOME=$PWD/state
rm -rf state
step() { printf '\n$ %s\n' "$*" >&2; "$@"; }

# A few hundred requests can certify a median. Anything but a pass ends the demo with an error.
step tune search smollm2 --slo p50_e2e=700ms --budget 5m --json > search.json
qps=$(python -c 'import json; print(json.load(open("search.json"))["qps"])')

step tune up smollm2.tuned.yaml server.port=0 -d
trap 'step tune down' EXIT
step tune bench serve smollm2.tuned.yaml --qps "$qps"
