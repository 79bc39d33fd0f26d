"""The entry points of the processes under a supervisor. The kernel never imports these."""
