"""Measure a model from outside, and judge the numbers. Nothing here changes its training."""
