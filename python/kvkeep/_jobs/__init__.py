"""What the kvkeep program runs as child processes. None of it is in the wheel."""
