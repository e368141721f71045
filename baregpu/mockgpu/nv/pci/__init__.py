"""An NVIDIA card on the bus, with no kernel driver: written from nouveau, nova-core and NVIDIA's open modules."""
