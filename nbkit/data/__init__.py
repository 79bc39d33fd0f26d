"""From a user's data to token ids, and the report of what happened to it on the way."""
