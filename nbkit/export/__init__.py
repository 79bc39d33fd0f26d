"""Taking a run's result away: merging, the model card and uploading."""
