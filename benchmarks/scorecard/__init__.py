"""How well the findings tell planted faults from healthy runs: ``python -m benchmarks.scorecard``."""
