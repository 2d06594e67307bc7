"""report.html: a run, or LoadGen's logs alone, as one page that needs no network."""
