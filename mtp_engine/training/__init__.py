"""Train a draft head by self-distillation. Needs the `torch` extra."""
