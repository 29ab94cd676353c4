"""Working out how an exporter made a graph's tensors from a checkpoint's."""
