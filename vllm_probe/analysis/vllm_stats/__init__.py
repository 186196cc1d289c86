"""Reports on a server without the probe, from vLLM's own statistics.

scrapes.py, prometheus.py and log.py each turn a source into readings. load.py adds those up, and
reader.py gives the causes their totals.
"""
