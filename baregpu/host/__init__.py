"""The seam to the operating system. A driver reaches the machine through a `Host` and in no other way."""
