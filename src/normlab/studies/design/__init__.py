"""Studies: a recipe, the keys that vary, and the seeds."""
