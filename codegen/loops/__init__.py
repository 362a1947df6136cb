"""The loop IR: a tree that holds every decision about how a program runs, for a target to print."""
