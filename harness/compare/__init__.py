"""Runs side by side: ratios with their intervals, changed settings and changed answers."""
