"""What this machine is and has. Reading it never starts CUDA."""
