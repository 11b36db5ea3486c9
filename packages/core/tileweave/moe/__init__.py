"""The routed expert FFN."""
