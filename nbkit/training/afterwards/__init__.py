"""The worker side of what follows training: scoring, generating and merging."""
