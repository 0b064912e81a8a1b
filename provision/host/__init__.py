"""What this machine has: driver, GPUs, glibc, compilers and toolkits."""
