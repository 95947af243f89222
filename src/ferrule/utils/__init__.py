"""What every package may use: errors, files, sockets and the operating system."""
