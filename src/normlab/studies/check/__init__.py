"""`check`: whether a model needs warmup at one rate, and how much."""
