"""Divides the requests' time among its causes. The server and the command line both run this."""
