"""`run`: every cell with every seed."""
