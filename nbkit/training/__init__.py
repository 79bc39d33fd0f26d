"""Loading and training models. This runs in the ranks; the kernel reaches it only by starting them."""
