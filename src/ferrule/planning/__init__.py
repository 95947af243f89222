"""Settings and a program in, a Plan out."""
