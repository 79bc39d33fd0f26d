"""Finding a model's files, loading it, and giving it an adapter."""
