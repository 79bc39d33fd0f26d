"""From examples to token ids."""
