"""The interface to SLURM: its commands, the job scripts, and detached runs."""
