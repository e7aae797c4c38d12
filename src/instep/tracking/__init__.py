"""What a run shows and records: its metrics, timeline, progress and results."""
