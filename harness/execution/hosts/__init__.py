"""Send a bench run's load from the nodes of a Ray cluster.

    driver.py ─ cluster.py ─ pipe ─▶ relay.py ─ Ray ─▶ worker.py, once on each host

Only relay.py imports Ray, in a process of its own.
"""
