"""AMD hardware as a queue sees it: rings, PM4 and SDMA. Nothing here knows how a queue was set up."""
