"""Looking at checkpoints: inspect, validate, schema and diff."""
