"""Comparisons of scenario variants: cases, paired seeds, confidence intervals and plots."""
