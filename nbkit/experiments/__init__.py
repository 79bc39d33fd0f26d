"""What follows training, from the kernel's side: evaluating, generating, sweeping, comparing and exporting."""
