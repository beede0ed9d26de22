"""Which frames and regions are anomalous, from a benchmark's own files or a CSV."""
