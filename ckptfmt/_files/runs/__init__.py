"""Reading a run's folder: its saves, their history, and the one that a resume takes."""
