"""From each held-out answer's score before and after to measures, intervals and a verdict."""
