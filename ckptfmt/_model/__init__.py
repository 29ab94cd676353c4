"""What a checkpoint is, apart from any file. This layer imports no other."""
