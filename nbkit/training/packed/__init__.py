"""The packed engine: every method on unpadded rows in which a shared prefix is computed once."""
