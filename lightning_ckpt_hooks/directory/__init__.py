"""One checkpoint folder: its manifest, its catalog, the commit of a save, and recovery after a kill."""
