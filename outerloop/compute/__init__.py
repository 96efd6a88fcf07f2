"""Where jobs run: Slurm or this machine, and the runner inside each task."""
