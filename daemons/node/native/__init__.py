"""Stacks of C and Fortran, from a copy of a thread's stack. No debugger is ever attached to a program."""
