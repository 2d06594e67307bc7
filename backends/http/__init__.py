"""Servers over HTTP: one streaming client, and a small dialect for each kind of server."""
