"""`check -- COMMAND`: the rate and warmup for an unchanged script."""
