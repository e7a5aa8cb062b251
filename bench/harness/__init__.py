"""What every benchmark shares: workloads, the timing method, targets and the record of results."""
