"""What reproducing the papers adds: benchmarks, stored runs, sweeps, tables and theory."""
