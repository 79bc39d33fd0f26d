"""Pure functions from snapshots to HTML. Text from users, data, logs and names passes through `markup.text`."""
