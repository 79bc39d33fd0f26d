"""How evaluations, comparisons and sweeps are shown, as HTML and as text."""
