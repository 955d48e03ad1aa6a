"""The three numbers that say what a stored result is compatible with."""

__version__ = "0.2.0"

# The layout of the store and of results.json. Raising it needs a migration and a stored test case.
FORMAT = 1

# Part of every run's name. Raise it whenever the same settings would train differently, which
# tests/train/test_reference_curves.py detects, so that stale runs are never reused.
NUMERICS = 1
WARMUP_RULE = 2  # likewise, for the runs with an automatic warmup alone

# What a cluster's workers must agree on with the driver.
IDENTITY = f"normlab {__version__} (format {FORMAT}, numerics {NUMERICS}.{WARMUP_RULE})"
