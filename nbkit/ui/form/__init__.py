"""The form that sets a run up, generated from `Config`."""

from nbkit.ui.form.form import Form

__all__ = ["Form"]
