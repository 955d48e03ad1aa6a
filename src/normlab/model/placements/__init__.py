"""Where the norms sit: the rules, and their formulas and diagrams."""
