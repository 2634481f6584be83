"""Models: one protocol, its adapters, and the catalog that binds a word to one."""
