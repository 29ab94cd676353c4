"""Moving bytes to and from files, and what a format is handed in order to do so."""
