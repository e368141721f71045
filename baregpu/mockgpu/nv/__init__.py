"""NVIDIA hardware as a channel sees it: GPFIFO, methods and QMDs. Nothing here knows how a channel was set up."""
