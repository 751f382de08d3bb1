"""Analysis of runs: summaries, reports, comparisons and the upper bound on delivery."""
