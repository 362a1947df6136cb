"""What generated Triton programs run on: the launcher, device functions and library routines."""
