"""Runs to act on: their list, and one of them live or ended. The form and `nbkit.list_runs()` show the same."""
