"""The faults that `inspect` looks for, each with its evidence and its remedy."""
