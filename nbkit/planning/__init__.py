"""Deciding how a run uses the machine, before any weights are loaded."""
