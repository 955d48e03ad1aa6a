"""`why`: which other choice a recipe step compensates for."""
