"""The format's text, and the code that keeps it honest. None of this is installed."""
