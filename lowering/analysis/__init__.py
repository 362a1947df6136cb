"""What passes and schedulers ask about a program. Nothing here changes one."""
