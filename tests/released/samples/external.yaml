model: {name: scripted}
external:
  command: [sh, serve.sh, "{port}", "{slots}", "{answer_s}"]
  params: {slots: [1, 4], answer_s: [0.3, 0.05]}
  version_command: [echo, version 1]
slo: {p50_e2e: 150ms}
