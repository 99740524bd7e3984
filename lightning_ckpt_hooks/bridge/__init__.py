"""All that touches Lightning's private names or differs between its versions."""
