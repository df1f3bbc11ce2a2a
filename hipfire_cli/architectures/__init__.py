"""Model families, written once as ops recorded into plans."""
