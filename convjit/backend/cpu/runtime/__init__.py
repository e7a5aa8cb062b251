"""What every kernel runs on: compiling, the calling convention, plans, threads and the machine."""
