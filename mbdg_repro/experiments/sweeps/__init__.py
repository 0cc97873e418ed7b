"""Sweeps: the runs that a table needs, made locally or on Slurm."""
