"""Incremental index updates. The entry point is `run.update_index`."""
