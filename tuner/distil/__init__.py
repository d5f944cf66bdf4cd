"""`tune train-draft`: heads for speculative decoding, distilled from the model's own answers."""
