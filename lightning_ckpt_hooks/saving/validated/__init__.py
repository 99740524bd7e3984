"""The weights that earned a score, which hooks may swap or change before they are saved."""
