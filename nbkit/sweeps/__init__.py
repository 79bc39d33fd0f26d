"""Several runs: their grid, their queue and their comparison."""
