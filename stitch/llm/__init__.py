"""What every user of a language model shares: its server, and the parser of its replies."""
