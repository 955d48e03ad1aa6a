"""The kinds of study. Each has a folder with its plan, its verdict and its report."""
