"""Evaluating and generating. Each has the kernel's side, and beside it the worker's."""
