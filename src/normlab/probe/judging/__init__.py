"""The judge: numbers in, a status and findings out. It needs no torch."""
