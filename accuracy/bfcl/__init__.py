"""The rules of the Berkeley Function Calling Leaderboard (BFCL) for single turns."""
