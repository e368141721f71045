"""Userspace drivers, one package per vendor. Each offers `probe(host)`."""
