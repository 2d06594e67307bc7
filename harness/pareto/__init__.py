"""`pareto`: an MLPerf Endpoints curve, as a rehearsal or through the reference client."""
