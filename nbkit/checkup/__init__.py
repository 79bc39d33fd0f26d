"""`nbkit.doctor()`: whether this machine can train, as a report that is safe to paste into a bug report.

`checks`, `machine`, `launches`, `supervised` and `findings` run in the caller, without torch; the rest in the ranks.
"""
