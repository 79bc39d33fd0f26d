"""A run as it goes on, in widgets or as plain progress, and its summary."""
