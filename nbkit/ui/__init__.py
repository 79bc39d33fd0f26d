"""What users see: the form, the panel and plain progress. Pure functions draw immutable snapshots."""
