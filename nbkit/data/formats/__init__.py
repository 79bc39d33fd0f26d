"""From rows to examples: which column is which, and what its cells mean."""
