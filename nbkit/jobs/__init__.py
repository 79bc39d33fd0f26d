"""The processes of a run: starting, supervising and explaining them."""
