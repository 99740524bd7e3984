"""The callbacks: thin adapters from the events of a run to the layers below."""
