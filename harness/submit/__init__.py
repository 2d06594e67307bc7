"""`submit`: from a system to a checked submission tree."""
