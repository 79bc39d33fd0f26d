"""The form that sets a run up, generated from `Config`."""
