"""MOCKGPU_OPTIONS=sanitize: finds the bugs that a GPU forgives on most runs."""
