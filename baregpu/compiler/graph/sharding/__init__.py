"""From one logical graph to a graph for each device, joined by RECEIVE nodes."""
