"""File formats. Each reader yields records, and knows nothing of what their columns mean."""
