"""Job-script templates and site profiles for SLURM."""
