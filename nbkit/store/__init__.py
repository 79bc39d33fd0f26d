"""What a run keeps: its folder, events, checkpoints and mirror."""
