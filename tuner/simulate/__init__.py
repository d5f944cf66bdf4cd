"""Predicts latency and capacity: cost models, their calibration, and the simulators."""
