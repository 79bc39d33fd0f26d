"""`nbkit.doctor()`: whether this machine can train, as a report that is safe to paste into a bug report.

`checks`, `machine`, `launches`, `supervised` and `report` run in the caller, without torch. The rest runs in the ranks.
"""

from nbkit.checkup.checks import check_up
from nbkit.checkup.report import Checkup

__all__ = ["Checkup", "check_up"]
