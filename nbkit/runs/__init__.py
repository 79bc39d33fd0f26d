"""The run folder and the processes around it. Nothing here imports torch into the caller's process."""
