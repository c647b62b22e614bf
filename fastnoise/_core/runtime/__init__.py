"""Threads, memory, the processor's features and the checking of arguments."""
