"""The same workloads on Onceward and on its peers: `python -m benchmarks`."""
