"""The ops that carry a state from token to token: causal convolutions and scans."""
