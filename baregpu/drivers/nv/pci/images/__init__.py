"""Parsers of the VBIOS and of the firmware files. They never touch the card."""
