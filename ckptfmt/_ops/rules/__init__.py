"""The one rules engine, behind convert, reset and restore."""
