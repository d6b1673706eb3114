"""`--workers`: several processes that share the captures, the sink and the state folder of one command."""
